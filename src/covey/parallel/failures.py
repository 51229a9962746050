"""Raises one rank's error on every rank, so that they can all save before they end."""

from traceback import format_exception

from covey.errors import Aborted, InputError, UserCodeError, first_line
from covey.parallel.ranks import Ranks


def raise_on_all(ranks: Ranks, error: BaseException | None) -> None:
    """Raises on all ranks if any has an error. Every rank must call it, with its own error or None."""
    errors = [each for each in ranks.all_gather(_make_picklable(error)) if each is not None]
    # A real error outranks a request to stop, so that all ranks end the same way.
    failures = [each for each in errors if not isinstance(each, Aborted)]
    if error is not None and not isinstance(error, Aborted):
        raise error
    if errors:
        raise (failures or errors)[0]


def _make_picklable(error: BaseException | None) -> BaseException | None:
    if error is None or isinstance(error, Aborted | InputError):
        return error
    if isinstance(error, UserCodeError):
        return UserCodeError(str(error), error.trace or "".join(format_exception(error.__cause__ or error)))
    return RuntimeError(f"Another process raised {type(error).__name__}: {first_line(error)}")
