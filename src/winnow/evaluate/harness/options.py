"""How one of lm-eval's tasks is run, where that differs from its definition."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from winnow.errors import WinnowError

ANY_TASK = "*"


@dataclass(frozen=True)
class TaskOptions:
    chat_template: bool = False
    thinking: bool = False
    shots: int | None = None
    generation: dict[str, Any] = field(default_factory=dict)
    metric: str | None = None  # a metric's name or a filter's

    @classmethod
    def of(cls, task: str, thinking: bool, **by_task: dict[str, Any]) -> Self:
        """Return a task's options, from settings that map a task, or `ANY_TASK`, to a value."""
        found = ((name, values.get(task, values.get(ANY_TASK))) for name, values in by_task.items())
        given: dict[str, Any] = {name: value for name, value in found if value is not None}
        return cls(**given, thinking=thinking and given.get("chat_template", False))

    @property
    def changes(self) -> dict[str, Any]:
        usual = type(self)()
        names = (item.name for item in fields(self))
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(usual, name)}

    @property
    def generation_kwargs(self) -> dict[str, Any] | None:
        temperature = self.generation.get("temperature")
        sampling = {} if temperature is None else {"do_sample": temperature > 0}  # or lm-eval would ignore it
        return self.generation | sampling or None

    def check(self, name: str, tasks: list[Any]) -> None:
        """Refuse a metric that lm-eval's tasks don't have, before any model is loaded."""
        for task in tasks if self.metric else ():
            known = [*task.aggregation(), *(entry["name"] for entry in task.config.filter_list or ())]
            if self.metric not in known:
                raise WinnowError(
                    f"lm_eval_metric: {name} has no metric or filter '{self.metric}'. Name one of: {', '.join(known)}."
                )
