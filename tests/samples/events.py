"""What TensorBoard's own reader finds."""

from tensorboard.util.tensor_util import make_ndarray


def scalars(reader, tag):
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in reader.Tensors(tag)]


def texts(reader, tag):
    return [(step, text.decode()) for step, text in scalars(reader, tag)]
