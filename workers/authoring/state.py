"""A rollout's typed state, and the guard that keeps its updates apart and valid."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from envserver.workers.authoring.rollout import Rollout, record_of
from envserver.workers.options import describe


class State(BaseModel):
    """What setup, tools, the user and rewards share as `rollout.state`. Every field needs a default."""

    model_config = ConfigDict(
        extra="forbid",
        validate_default=True,
        arbitrary_types_allowed=True,
        ser_json_inf_nan="constants",
        defer_build=True,
    )


class InvalidState(ValueError):
    """An update was refused, and the state is as it was before."""


class StateGuard:
    def __init__(self, rollout: Rollout) -> None:
        self._rollout = rollout
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def update(self) -> AsyncIterator[None]:
        """Run a block alone, in order of arrival, and undo its changes if they are invalid or it is cut off.

        Checking at the end, and not on assignment, also catches `state.items.append(...)`, and allows an update that
        spans two fields. Its credit is undone with it, or a reward that the state allows once could be had again.
        """
        async with self._turn:
            state = self._rollout.state
            if not isinstance(state, State):
                yield
                return
            before, credits = _values(state), record_of(self._rollout).credits
            had = len(credits)

            def undo() -> None:
                self._set(state, before)
                del credits[had:]

            try:
                yield
            except (asyncio.CancelledError, TimeoutError):
                undo()
                raise
            finally:
                try:
                    self._set(state, _values(self._rollout.state))
                except Exception as error:  # a validator may raise anything
                    undo()
                    reason = describe(error) if isinstance(error, ValidationError) else repr(error)
                    raise InvalidState(f"the state refused this update ({reason})") from None

    def _set(self, state: State, values: Any) -> None:
        """Validate `values`, and set the fields that differ in place, since a toolset may have kept a part."""
        checked = type(state).model_validate(values, by_name=True)
        vars(state).update({name: value for name, value in vars(checked).items() if not _agree(state, checked, name)})
        self._rollout.state = state


def _agree(state: State, checked: State, field: str) -> bool:
    try:
        held, wanted = (
            each.model_dump(include={field}, round_trip=True, warnings="error") for each in (state, checked)
        )
        return field in held and held == wanted
    except Exception:  # a value of the wrong type, or one that cannot be compared
        return False


def _values(state: Any) -> Any:
    """Copy the state with its nested models taken apart, since pydantic does not check inside an instance."""
    return vars(state) | state.model_dump(round_trip=True, warnings=False) if isinstance(state, State) else state
