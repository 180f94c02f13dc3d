"""ONNX Runtime's exceptions, as those that tenjit raises in their place."""

from tenjit import errors

Fail = RuntimeException = errors.Error
InvalidArgument = errors.InputError
InvalidGraph = InvalidProtobuf = NoSuchFile = errors.ModelError
NotImplemented = errors.UnsupportedError
