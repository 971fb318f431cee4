"""Every setting. A class is a gin name and a field a binding; docs/settings.md is made from the docstrings."""

import dataclasses
from typing import Any, Literal

from spmd_asr.errors import InputError
from spmd_asr.settings.validation import Count, Group, Hook, Natural, NonNegative, Positive, Rate, Seed, Share, Text


@dataclasses.dataclass(frozen=True)
class Run(Group):
    """Where a run lives, how long it is, and how large its updates are."""

    workdir: Text | None = None
    """The folder for checkpoints, metrics and the export. It is never wiped."""
    steps: Count | None = None
    """Optimizer updates in all. Wins over `epochs`."""
    epochs: Positive = 1.0
    """Passes over the training data, where `steps` is not set. Turned into steps once, when the run starts."""
    batch_size: Count | None = None
    """Rows per update, over all devices and micro-batches. Wins over `per_device_batch_size`."""
    per_device_batch_size: Count = 4
    """Rows that a device holds in one micro-batch; devices along `tensor` hold the same rows. Turned into
    `batch_size` once, when the run starts."""
    accumulation_steps: Count = 1
    """Micro-batches per update. More of them need less memory and give the same update."""
    seed: Seed = 0
    """Decides the data order, dropout and random weights."""
    log_every: Count = 10
    """Steps between lines of `metrics.jsonl`. The last step always has one."""
    max_nonfinite_steps: Count = 10
    """This many skipped steps in a row end the run with status 3."""
    compilation_cache: Text | bool = True
    """A folder for compiled programs, or False for none. True means `$JAX_COMPILATION_CACHE_DIR`, or else
    `spmd_asr/jax` in the user's cache folder."""


@dataclasses.dataclass(frozen=True)
class Model(Group):
    """The model to start from, and how to compute with it."""

    name: Text | None = None
    """A Hub name, a model folder or a workdir. Private Hub models need `HF_TOKEN` or `hf auth login`."""
    revision: Text | None = None
    """The branch, tag or commit of a Hub model."""
    step: Count | Literal["best"] | None = None
    """The checkpoint to take from a workdir. None means the last."""
    cache_dir: Text | None = None
    """Where Hub downloads are kept. None means the Hugging Face default."""
    config: Text | None = None
    """A Hub name, folder or JSON file to take `config.json` from, in place of `name`."""
    tokenizer: Text | None = None
    """A Hub name or folder to take the tokenizer from, in place of `name`."""
    feature_extractor: Text | None = None
    """A Hub name or folder to take `preprocessor_config.json` from, in place of `name`."""
    from_scratch: bool = False
    """Start from random weights, so that only a config and a tokenizer are needed."""
    config_overrides: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Values that replace those of `config.json`, such as `{'decoder_layers': 2}` with `from_scratch`."""
    network: Hook | None = None
    """A subclass of the Whisper network, with the same parameters, to compute with in its place."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type of activations and matrix products. `auto` is bfloat16 on TPUs and on GPUs that have it, and otherwise
    float32. Weights, norm statistics, softmax and loss are always float32."""
    remat: Literal["auto", "none", "matmuls", "attention", "full"] = "auto"
    """What a layer keeps for the backward pass: everything (`none`), the results of projections and attention
    (`matmuls`), those of attention alone (`attention`), or only its input (`full`). `auto` is `none` up to
    whisper-base's size and `attention` above."""
    scan_layers: bool = True
    """Compile one layer and loop over it. False unrolls the loop. Checkpoints are the same either way."""
    freeze: tuple[Literal["encoder", "convolutions", "decoder", "token_embedding", "decoder_positions"], ...] = ()
    """Parts that stay as they are, with no gradients or optimizer state."""
    dropout: Rate | None = None
    """Dropout on embeddings and on each block's output. Here and below, None keeps the model's own rate."""
    attention_dropout: Rate | None = None
    """Dropout on attention weights."""
    activation_dropout: Rate | None = None
    """Dropout inside the feed-forward blocks."""
    encoder_layerdrop: Rate | None = None
    """The chance that a step skips an encoder layer."""
    decoder_layerdrop: Rate | None = None
    """The chance that a step skips a decoder layer."""


@dataclasses.dataclass(frozen=True)
class Mesh(Group):
    """How the devices are arranged. Axes left at None are chosen to use all devices."""

    data: Count | None = None
    """Copies of the model, each with its own rows."""
    fsdp: Count | None = None
    """Devices that split the rows and also the weights and optimizer state."""
    tensor: Count | None = None
    """Devices that split attention heads, feed-forward units and the vocabulary."""


@dataclasses.dataclass(frozen=True)
class Data(Group):
    """The manifests, and how they are read."""

    train: Text | None = None
    """The training manifest."""
    eval: Text | None = None
    """The manifest that is scored: the validation set of `train`, or the data of `evaluate`."""
    max_unreadable_share: Share = 0.01
    """The share of clips that may be missing or corrupt before the command stops with status 2."""
    read_threads: Count = 8
    """Threads that decode audio."""
    prefetch_batches: Count = 2
    """Batches that wait on the devices."""


@dataclasses.dataclass(frozen=True)
class Targets(Group):
    """What the decoder is taught to write."""

    language: Text | None = None
    """The language of rows that name none: a code, an English name or a locale (`sv`, `Swedish`, `sv-SE`)."""
    task: Literal["transcribe", "translate"] = "transcribe"
    """The task of rows that name none."""
    language_aliases: dict[Text, Text] = dataclasses.field(default_factory=dict)
    """Lends an existing token to a language that has none: `{'tw': 'sw'}`."""
    empty_text_is_silence: bool = False
    """Train on rows with an empty transcript as no-speech rows. Otherwise they are dropped and counted."""
    buckets: tuple[Count, ...] = (64, 128, 256)
    """Lengths, in tokens, that batches are padded to. The decoder's full length is always added. Each bucket in
    use is compiled once."""
    label_smoothing: Rate = 0.0
    """The share of each target's probability that is spread over the vocabulary, in training only."""


@dataclasses.dataclass(frozen=True)
class Packing(Group):
    """Joining short clips into one row, so that a step sees speech where it would see padding."""

    enabled: bool = True
    """False gives every clip its own row."""
    single_share: Share = 0.25
    """The share of rows that keep a single clip, so that the model still meets short clips followed by silence."""
    max_tokens: Count = 256
    """A packed row stays within this many tokens. A single clip may use the decoder's full length."""


@dataclasses.dataclass(frozen=True)
class Optimizer(Group):
    """AdamW, or another Optax optimizer, and its schedule."""

    learning_rate: Positive = 1e-5
    """The peak rate."""
    schedule: Literal["linear", "cosine", "constant"] | Hook = "linear"
    """What follows the warm-up. A reference, such as `@optax.exponential_decay`, must make an Optax schedule, and
    replaces both `learning_rate` and the warm-up."""
    warmup_steps: Natural = 0
    """Updates over which the rate rises to its peak."""
    clip_norm: Positive | None = 1.0
    """The largest global gradient norm. None turns clipping off."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay. Biases and norms get none."""
    beta1: Rate = 0.9
    """AdamW's decay of the first moment."""
    beta2: Rate = 0.98
    """AdamW's decay of the second moment."""
    epsilon: Positive = 1e-6
    """AdamW's epsilon."""
    factory: Hook | None = None
    """An optimizer in place of AdamW, such as `@optax.lion`. It gets the learning rate and weight decay from here,
    and the rest from its own bindings: `optax.lion.b2 = 0.99`."""


@dataclasses.dataclass(frozen=True)
class Checkpoints(Group):
    """Saving and resuming."""

    every: Count = 500
    """Steps between checkpoints. Evaluated steps and the last step are saved as well."""
    keep: Count | None = 3
    """How many of the latest are kept, beside the best. None keeps all."""
    restore_step: Count | None = None
    """Go back to this checkpoint, once. Later ones are moved aside, and the same command then resumes as usual."""
    allow_new_data_order: bool = False
    """Resume although the data, seed, batch size, targets or packing changed. Weights, optimizer and step carry on,
    and the new data order starts from its beginning."""


@dataclasses.dataclass(frozen=True)
class Evaluation(Group):
    """Decoding and scoring."""

    every: Count = 500
    """Steps between evaluations of the validation set. The last step is always evaluated."""
    at_start: bool = True
    """Evaluate at step 0 too, as the baseline."""
    batch_size: Count | None = None
    """Rows decoded at once, over all devices. Wins over `per_device_batch_size`."""
    per_device_batch_size: Count = 8
    """Rows decoded at once on a device."""
    max_new_tokens: Count | None = None
    """The most tokens decoded for a row. None allows the decoder's full length."""
    normalizer: Literal["default", "english", "basic"] = "default"
    """Applied to references and hypotheses for `wer` and `cer`. `english` and `basic` are Whisper's own."""
    metric: Literal["auto", "wer", "cer", "exact_wer", "exact_cer", "loss"] = "auto"
    """Picks the best checkpoint. `auto` is `cer` if most rows are in a language without spaces, and else `wer`."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """All groups. Only the code that wires a job together sees this; the rest takes the groups it uses."""

    run: Run = dataclasses.field(default_factory=Run)
    model: Model = dataclasses.field(default_factory=Model)
    mesh: Mesh = dataclasses.field(default_factory=Mesh)
    data: Data = dataclasses.field(default_factory=Data)
    targets: Targets = dataclasses.field(default_factory=Targets)
    packing: Packing = dataclasses.field(default_factory=Packing)
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    checkpoints: Checkpoints = dataclasses.field(default_factory=Checkpoints)
    evaluation: Evaluation = dataclasses.field(default_factory=Evaluation)


def required(value: str | None, flag: str, binding: str) -> str:
    if value is None:
        raise InputError(f"{flag} is missing. Give it, or bind {binding}.")
    return value
