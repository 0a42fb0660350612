"""ONNX Runtime's exceptions. Each that is raised here is also one of tensorkiln's."""

from .. import _errors


class Fail(_errors.Error):
    pass


class InvalidArgument(_errors.Error):
    pass


class InvalidGraph(_errors.Error):
    pass


class InvalidProtobuf(_errors.Error):
    pass


class NoSuchFile(_errors.Error):
    pass


class NotImplemented(_errors.Error):
    pass


class RuntimeException(_errors.Error):
    pass


class EPFail(_errors.Error):
    pass


BY_NAME: dict[str, object] = {
    kind.__name__: kind for kind in _errors.Error.__subclasses__() if kind.__module__ == __name__
}


class WrongArgument(InvalidArgument, _errors.ArgumentMismatch):
    pass


class WrongIndex(InvalidArgument, _errors.IndexOutOfRange):
    pass


class MissingFile(NoSuchFile, _errors.NotFound):
    pass


class Refused(NotImplemented, Fail, _errors.Unsupported):
    pass


class WrongModel(InvalidGraph, InvalidProtobuf, Fail, _errors.Invalid):
    pass


class FailedCheck(Fail, RuntimeException, _errors.CheckFailed):
    pass


class Terminated(Fail, _errors.Cancelled):
    pass


class NoMemory(Fail, RuntimeException, _errors.OutOfMemory):
    pass


_BOTH = (
    WrongArgument,
    WrongIndex,
    MissingFile,
    Refused,
    WrongModel,
    FailedCheck,
    Terminated,
    NoMemory,
)


def translated(error: _errors.Error) -> _errors.Error:
    """An equal error that programs for ONNX Runtime catch too."""
    both = next((kind for kind in _BOTH if type(error) in kind.__bases__), None)
    return error if both is None else both(*error.args)
