"""Reads a class's methods as tools, and calls them with a model's arguments."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from envserver.workers import user_code
from envserver.workers.authoring.content import Result
from envserver.workers.authoring.decorators import has_teardown
from envserver.workers.authoring.rollout import Rollout
from envserver.workers.authoring.toolset import Hosted, Toolset
from envserver.workers.errors import ConfigError, HostError, RolloutFault
from envserver.workers.runtimes import host_health
from envserver.workers.serializable import to_serializable

RESPOND = "respond"
"""A user's one method."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON schema."""
    takes_rollout: bool = False


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # titles repeat the names, in every prompt


class Method:
    def __init__(self, name: str, function: Callable[..., Any], *, is_bound: bool) -> None:
        import docstring_parser  # a taskset without tools never pays for it

        parameters = list(inspect.signature(function).parameters.values())[0 if is_bound else 1 :]
        doc = docstring_parser.parse(inspect.getdoc(function) or "")
        self._arguments = _arguments_model(function, parameters, {p.arg_name: p.description for p in doc.params})
        self._aliases = {name: str(field.alias) for name, field in self._arguments.model_fields.items()}
        schema = self._arguments.model_json_schema(schema_generator=_Untitled)
        del schema["title"]
        takes_rollout = any(parameter.name == "rollout" for parameter in parameters)
        self.tool = Tool(name, (doc.description or "").strip(), schema, takes_rollout)

    async def call(self, instance: Hosted, arguments: dict[str, Any], rollout: Rollout) -> Result:
        """Call the tool. Whatever goes wrong is an error result, except a fault and cancellation."""
        try:
            with user_code.Blame(_Raised, self.tool.name):  # the types' validators are the author's code too
                return await self._call(instance, arguments, rollout)
        except _Raised as raised:
            if shortage := host_health.shortage_behind(raised.__cause__):
                raise HostError(shortage) from raised.__cause__
            return Result.error(to_serializable(raised.__cause__))

    async def _call(self, instance: Hosted, arguments: dict[str, Any], rollout: Rollout) -> Result:
        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
            return Result.error(f"bad arguments for {self.tool.name}: {'; '.join(problems)}")
        values = {alias: getattr(checked, name) for name, alias in self._aliases.items()}
        if self.tool.takes_rollout:
            values["rollout"] = rollout
        value = await user_code.call(partial(getattr(instance, self.tool.name), **values))
        return Result.from_tool(value) if isinstance(instance, Toolset) else Result.of(value)


class _Raised(RolloutFault):
    """Wraps what a tool raised, inside `Method.call`."""


def methods_of(cls: type[Hosted]) -> dict[str, Method]:
    """Return a class's tools in the order of their definition, so that every worker builds the same prompt."""
    names = [RESPOND] if not issubclass(cls, Toolset) else _public_methods(cls)
    methods = {}
    for name in names:
        is_bound = isinstance(inspect.getattr_static(cls, name), staticmethod | classmethod)
        try:
            methods[name] = Method(name, getattr(cls, name), is_bound=is_bound)
        except Exception as error:
            raise ConfigError(f"{cls.__name__}.{name} cannot be a tool: {str(error).splitlines()[0]}") from error
        if issubclass(cls, Toolset) and not methods[name].tool.description:
            raise ConfigError(f"{cls.__name__}.{name} needs a docstring to be a tool, or a leading _ not to be one")
    if not methods:
        raise ConfigError(f"{cls.__name__} has no public method, so no tool")
    return methods


def _public_methods(cls: type[Hosted]) -> list[str]:
    names = dict.fromkeys(name for ancestor in reversed(cls.__mro__) for name in vars(ancestor))
    for name in ("timeout", "placement", "sandbox", "config"):
        if inspect.isroutine(getattr(cls, name, None)):
            raise ConfigError(f"{cls.__name__}.{name} is a setting of every toolset, so a tool needs another name")
    own = (name for name in names if not name.startswith("_") and not _is_hook(cls, name))
    # `isroutine` alone would take a cached_property for a method.
    return [name for name in own if inspect.isroutine(member := getattr(cls, name)) and callable(member)]


def _is_hook(cls: type[Hosted], name: str) -> bool:
    if name == "teardown":  # with other parameters, it is a tool of that name
        return cls.teardown is Hosted.teardown or has_teardown(cls, Hosted)
    return hasattr(Toolset, name)


def _arguments_model(
    function: Callable[..., Any], parameters: list[inspect.Parameter], descriptions: dict[str, str | None]
) -> type[BaseModel]:
    hints = get_type_hints(function, localns={"Rollout": Rollout}, include_extras=True)
    fields: dict[str, Any] = {}
    for number, parameter in enumerate(parameters):
        name = parameter.name
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"the parameter {parameter} cannot be passed by name")
        if name == "rollout":
            continue
        # An alias, because `json`, `schema` and `copy` are fine names for a parameter and not for a field.
        field = Field(alias=name, description=text) if (text := descriptions.get(name)) else Field(alias=name)
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"argument_{number}"] = (Annotated[hints.get(name, Any), field], default)
    return create_model("Arguments", __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields)
