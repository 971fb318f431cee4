"""Language codes, names and locales to a checkpoint's language tokens."""

import re
from collections.abc import Mapping

import langcodes
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from spmd_asr.errors import InputError, did_you_mean

# Standard codes for languages that Whisper knows by another.
_WHISPER_CODES = {"cmn": "zh", "fil": "tl", "iw": "he", "jv": "jw", "nb": "no"}


def language_code(language: str) -> str:
    """`sv`, `Swedish`, `sv-SE`, `swe` and `<|sv|>` all give `sv`."""
    name = language.strip().lower().removeprefix("<|").removesuffix("|>")
    code = TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0]
    standard = langcodes.standardize_tag(code, macro=True) if re.fullmatch("[a-z]{3}", code) else code
    known = _WHISPER_CODES.get(standard, standard)
    return str(known if known in LANGUAGES else code)


class Languages:
    """The languages that a model has a token for, and those that borrow one."""

    def __init__(self, tokens: Mapping[str, int], aliases: Mapping[str, str]) -> None:
        self.tokens = dict(tokens)
        for alias, lender in aliases.items():
            code, lender_code = language_code(alias), language_code(lender)
            if lender_code not in tokens:
                raise InputError(
                    f"Targets.language_aliases lends {alias!r} the token of {lender!r}, but this model has no such "
                    f"token. Choose one of: {' '.join(sorted(tokens))}."
                )
            if not re.fullmatch("[a-z]{2,3}", code):
                raise InputError(
                    f"Targets.language_aliases names {alias!r}. Use the language's two- or three-letter ISO 639 code, "
                    "there and in the data."
                )
            if tokens.get(code, tokens[lender_code]) != tokens[lender_code]:
                raise InputError(
                    f"{alias!r} already has a token in this model. Remove it from Targets.language_aliases."
                )
            self.tokens[code] = tokens[lender_code]

    def of_token(self, token: int) -> str:
        """A language that borrows a token goes before its owner, since the model was tuned for the borrower."""
        return min((code for code, own in self.tokens.items() if own == token), key=LANGUAGES.__contains__)

    def resolve(self, language: str) -> str:
        code = language_code(language)
        if code not in self.tokens:
            names = [name for name, known in TO_LANGUAGE_CODE.items() if known in self.tokens]
            example = code if re.fullmatch("[a-z]{2,3}", code) else "tw"
            raise InputError(
                f"This model has no token for the language {language!r}.{did_you_mean(language, names)} To train a new "
                "language, name it by its ISO 639 code and lend it the token of a related one: "
                f"--language {example} --gin_param \"Targets.language_aliases={{'{example}': 'CODE'}}\"."
            )
        return code
