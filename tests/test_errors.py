import errno
import importlib
import inspect
import pickle
import pkgutil

import segtrain

ARGUMENTS = {"error": OSError(errno.EACCES, "Permission denied"), "signal_number": 15}  # The rest take text.


def subclasses(kind):
    return {kind}.union(*map(subclasses, kind.__subclasses__()))


def test_every_error_survives_the_trip_between_processes():
    for module in pkgutil.walk_packages(segtrain.__path__, "segtrain."):
        if module.name != "segtrain.__main__":
            importlib.import_module(module.name)
    kinds = subclasses(segtrain.SegtrainError)
    assert "BoxesOnly" in {kind.__name__ for kind in kinds}
    for kind in kinds:
        _, *names = inspect.getfullargspec(kind.__init__).args
        error = kind(*(ARGUMENTS.get(name, f"<{name}>") for name in names or ["message"]))
        arrived = pickle.loads(pickle.dumps(error))
        assert (type(arrived), str(arrived), vars(arrived)) == (kind, str(error), vars(error))
