"""What a patched module holds: its plan, the facts that the plan rests on, and its tally in the report."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensor

from ffnkit._models import conditions
from ffnkit._models.compiling import real
from ffnkit._models.facts import Facts
from ffnkit._models.hooks import unless_changed, with_unhooked_children
from ffnkit._models.packed import Options, may_autocast
from ffnkit._models.plans import Modules, Plan, Tensors
from ffnkit._models.symbols import NotEquivalent
from ffnkit._models.tracer import Tracer


@dataclass(slots=True)
class Ready:
    """A plan that can run now, but for any hooks on the children that it skips."""

    plan: Any
    modules: Modules
    weights: Tensors
    hooks: str | None


class Takeover:
    def __init__(self, kind: type[Plan], options: Options) -> None:
        self.kind, self.options = kind, options
        self.outcomes: Counter[str | None] = Counter()  # None, or why it fell back
        self.traced: tuple[Facts, Plan | str] | None = None  # one attribute, so that threads never see half of it

    def __reduce__(self) -> Any:
        """A deep copy or a pickle traces its own module when it is first called, and counts for no report."""
        return Takeover, (self.kind, self.options)

    def modules_and_plan(self, module: nn.Module, may_trace: bool = True) -> tuple[Facts, Modules, Plan | str]:
        """The plan or why there is none, traced again if the module has changed."""
        if traced := self.traced:
            facts, plan = traced
            if (modules := facts.find_modules(module)) is not None:
                return facts, modules, plan
        if not may_trace:
            return Facts(), [], "it changes as it is traced"
        facts = Facts()
        try:
            self.traced = facts, self.kind(Tracer(module, facts))
        except NotEquivalent as reason:
            self.traced = facts, str(reason)
        return self.modules_and_plan(module, may_trace=False)

    def describe(self, module: nn.Module) -> str:
        """What will run the module. Raises NotEquivalent if no input would be taken as things are."""
        facts, modules, plan = self.modules_and_plan(module)
        if isinstance(plan, str):
            raise NotEquivalent(plan)
        if not (weights := plan.weights(modules)):
            return plan.description
        if problem := conditions.types_problem((), weights):
            raise NotEquivalent(problem)
        name, first = _stand_in_for_input(weights)
        if problem := conditions.tensor_problem(first):
            raise NotEquivalent(f"{name} {problem}")
        problem, hooks = conditions.children_problems(facts, modules, first)
        if problem := problem or hooks or plan.weights_problem(first, weights) or plan.module_problem(module, first):
            raise NotEquivalent(problem)
        return plan.description

    def prepare(self, module: nn.Module, inputs: tuple[Any, ...], compiling: bool) -> Ready | str:
        if module.training:  # passes with and without gradients must agree there
            return "it is in training mode"
        if compiling:  # our tracer cannot run inside torch's, but it can run beside it
            torch._dynamo.comptime.comptime(
                lambda context: real(context, "self").modules_and_plan(real(context, "module"))
            )
        facts, modules, plan = self.modules_and_plan(module, not compiling)
        if isinstance(plan, str):
            return plan
        x, weights = inputs[0], plan.weights(modules)
        problem, hooks = conditions.children_problems(facts, modules, x) if facts.children else (None, None)
        if weights and not problem:
            problem = (
                conditions.types_problem(inputs, weights)
                or (conditions.autocast_problem(x, weights) if may_autocast() else None)
                or plan.module_problem(module, x)
            )
        ready = Ready(plan, modules, weights, hooks)
        if not problem and (compiling or type(x) is FakeTensor):
            problem = _why_refused(ready, inputs)
        return problem or ready

    def count(self, reason: str | None, compiling: bool) -> None:
        """A compiled graph runs no Python, so there a call counts once, as it is compiled."""
        if compiling:
            torch._dynamo.comptime.comptime(lambda context: real(context, "self").count(real(context, "reason"), False))
        else:
            self.outcomes[reason] += 1

    def _run(self, ready: Ready, inputs: tuple[Any, ...]) -> Any:
        try:
            return ready.plan.run(ready.modules, ready.weights, self.options, *inputs)
        except (TypeError, ValueError, RuntimeError) as refusal:  # it wrote nothing, and the original may do better
            return _why_refused(ready, inputs) or f"ffnkit could not take it ({str(refusal).partition(':')[0]})"

    def _run_under_hooks(self, module: nn.Module, original: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        hooked = original(module, *inputs)
        ready = self.prepare(module, inputs, False)  # a hook may have changed anything
        ours = ready if isinstance(ready, str) else self._run(ready, inputs)
        if isinstance(ours, str):
            return hooked
        return unless_changed(ours, hooked, original(with_unhooked_children(module), *inputs))

    def forward(self, module: nn.Module, original: Callable[..., Any], arguments: Any, keywords: dict[str, Any]) -> Any:
        compiling = torch.compiler.is_dynamo_compiling()
        inputs = _positional(original, arguments, keywords) if keywords else arguments
        if len(inputs) != self.kind.inputs:
            result: Any = "it was called with other arguments"
        elif (
            type(ready := conditions.thread_problem(compiling) or self.prepare(module, inputs, compiling)) is not Ready
        ):
            result = ready
        elif not ready.hooks:
            result = self._run(ready, inputs)
        elif ready.weights and not torch.compiler.is_compiling():
            self.count(ready.hooks, False)
            return self._run_under_hooks(module, original, inputs)
        else:
            result = ready.hooks

        if type(result) is str:
            self.count(result, compiling)
            return original(module, *arguments, **keywords)
        self.count(None, compiling)
        return result


def _stand_in_for_input(weights: Tensors) -> tuple[str, torch.Tensor]:
    """The first tensor. Quantised weights go with an input of any dtype."""
    for name, weight in weights.items():
        if isinstance(weight, torch.Tensor):
            return name, weight
    name, weight = next(iter(weights.items()))
    return name, torch.empty(0, dtype=torch.float32, device=weight.device)


def _why_refused(ready: Ready, inputs: tuple[Any, ...]) -> str | None:
    if not ready.weights:
        return None
    if problem := conditions.tensor_problem(inputs[0]):
        return f"its input {problem}"
    problem = ready.plan.weights_problem(inputs[0], ready.weights)
    return problem or conditions.gradient_problem(inputs, ready.weights)


def _positional(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of a method in order, or none if they do not simply continue the positional ones."""
    code = inspect.unwrap(function).__code__
    names = code.co_varnames[1 + len(arguments) : code.co_argcount]
    return (*arguments, *(keywords[name] for name in names)) if set(names) == set(keywords) else ()
