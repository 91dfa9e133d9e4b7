"""Winnow in a notebook. The names in `__all__` are public; every other module may change.

observation = api.observe(model, "my-chats.jsonl:256")
api.write(api.plan(observation, ratio=0.25, method="reconstruct+refit"), "smaller")
"""

from winnow.api.observing import Observation, observe
from winnow.api.planning import Planned, plan, write
from winnow.errors import WinnowError

__all__ = ["Observation", "Planned", "WinnowError", "observe", "plan", "write"]
