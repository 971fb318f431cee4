"""Whisper as the trainer sees it."""

from pathlib import Path

import jax
import numpy as np

from spmd_asr import settings
from spmd_asr.decoding.greedy import TokenRules, greedy_search
from spmd_asr.families.whisper import config
from spmd_asr.families.whisper.export import SUPPRESSION_LISTS, write_configs
from spmd_asr.families.whisper.objective import WhisperObjective
from spmd_asr.families.whisper.rows import WhisperRows
from spmd_asr.families.whisper.transcripts import spoken_text
from spmd_asr.families.whisper.vocabulary import Vocabulary
from spmd_asr.input_pipeline.batches import Batch
from spmd_asr.models import files as model_files
from spmd_asr.models.parameters import Params, Shapes
from spmd_asr.models.whisper import weights
from spmd_asr.models.whisper.features import log_mel
from spmd_asr.models.whisper.network import CachedDecoder


class WhisperFamily(WhisperObjective):
    def __init__(
        self,
        files: model_files.ModelFiles,
        model: settings.Model,
        targets: settings.Targets,
        augmentation: settings.Augmentation,
        device: jax.Device,
    ) -> None:
        super().__init__(files, model, targets, augmentation, device)
        self.files, self._model = files, model
        self.vocabulary = Vocabulary(files, self.arch.vocab_size)
        self.rows = WhisperRows(self.vocabulary, self.arch, targets)

    def initial_params(self, shapes: Shapes, seed: int) -> Params:
        if self._model.from_scratch:
            shardings = {name: shape.sharding for name, shape in shapes.items()}
            return dict(jax.jit(self.blueprint.initialize, out_shardings=shardings)(jax.random.key(seed)))
        paths = model_files.find_weights(self._model)
        return weights.read_weights(paths, self.parameters, shapes, self.arch.vocab_size)

    def predict(self, params: Params, batch: Batch, max_new_tokens: int | None) -> tuple[jax.Array, jax.Array]:
        network, prefix = self.blueprint.bind(params), batch["prefix"]
        encoded = network.encode(log_mel(batch["audio"], self.arch.num_mel_bins))
        losses = self._row_losses(network.decode(batch["tokens"], encoded), batch, label_smoothing=0.0)
        room = self.arch.max_target_positions - prefix.shape[1]
        new_tokens = min(max_new_tokens or room, room)
        decoder = CachedDecoder.listening_to(encoded, network)
        cache = decoder.empty_cache(prefix.shape[1] + new_tokens)
        return losses, greedy_search(decoder.step, cache, prefix, batch["clips"] > 0, self._token_rules(), new_tokens)

    def to_text(self, ids: np.ndarray) -> str:
        return self.vocabulary.decode(ids.tolist())

    def spoken_text(self, transcript: str) -> str:
        return spoken_text(transcript)

    def write_configs(self, folder: Path, language: str | None, task: str | None) -> None:
        # Without this run's dropout rates, which are no part of the model.
        arch = config.architecture(self.files, settings.Model(config_overrides=self._model.config_overrides))
        write_configs(folder, self.files, arch, self.vocabulary, self.rows.languages.tokens, language, task)

    def write_weights(self, folder: Path, params: Params) -> None:
        weights.write_weights(folder / model_files.WEIGHTS, params, self.parameters, self.arch.vocab_size)

    def _token_rules(self) -> TokenRules:
        """Text and the end token, less the checkpoint's suppression lists."""
        lists = self.files.json(model_files.CONFIG) | self.files.json(model_files.GENERATION_CONFIG)
        ids = np.arange(self.arch.padded_vocab_size)
        never, not_first = (np.isin(ids, lists.get(name) or []) for name in SUPPRESSION_LISTS)
        allowed = (ids <= self.vocabulary.end) & ~never
        return TokenRules(self.vocabulary.end, allowed, allowed & ~not_first)
