"""What a patched module holds: its plan, the facts that the plan rests on, and its tally in the report."""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ffnkit._models.conditions import forward_problem, hook_problem, tensor_problem, thread_problem
from ffnkit._models.facts import Facts
from ffnkit._models.hooks import unless_changed, with_unhooked_children
from ffnkit._models.plans import Modules, Plan, Tensors
from ffnkit._models.symbols import NotEquivalent
from ffnkit._models.tracer import Tracer


class Ready(NamedTuple):
    """A plan that can run now, but for any hooks on the children that it skips."""

    plan: Any
    modules: Modules
    weights: Tensors
    hooks: str | None


def real_value(context: Any, name: str) -> Any:
    """While torch.compile traces a function, the object that one of its variables stands for."""
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize().value


class Takeover:
    def __init__(self, kind: type[Plan], batch_invariant: bool, outcomes: Counter[str | None] | None = None) -> None:
        self.kind, self.batch_invariant = kind, batch_invariant
        self.outcomes: Counter[str | None] = Counter() if outcomes is None else outcomes  # None, or why it fell back
        self.traced: tuple[Facts, Plan | str] | None = None  # one attribute, so that threads never see half of it

    def __reduce__(self) -> Any:
        """A deep copy or a pickle traces its own module when it is first called, and counts for no report."""
        return Takeover, (self.kind, self.batch_invariant)

    def _trace(self, module: nn.Module) -> tuple[Facts, Plan | str]:
        facts = Facts()
        try:
            self.traced = facts, self.kind(Tracer(module, facts))
        except NotEquivalent as reason:
            self.traced = facts, str(reason)
        return self.traced

    def _plan_for(self, module: nn.Module, may_trace: bool = True) -> tuple[Facts, Plan | str, Modules]:
        """The plan or why there is none, traced again if the module has changed."""
        traced = self.traced
        modules = traced[0].find_modules(module) if traced else None
        if modules is None and may_trace:
            traced = self._trace(module)
            modules = traced[0].find_modules(module)
        if traced is None or modules is None:
            return Facts(), "it changes as it is traced", []
        return traced[0], traced[1], modules

    def _children_problem(self, facts: Facts, modules: Modules, device: Any) -> tuple[str | None, str | None]:
        """Why the children cannot be skipped at all, and which has hooks."""
        hooks = None
        for (_, name, _), child in zip(facts.children, modules[1:], strict=True):
            if problem := forward_problem(child, device):
                return f"{name} {problem}", None
            if problem := hook_problem(child):
                hooks = f"{name} {problem}"
        return None, hooks

    def describe(self, module: nn.Module) -> str:
        """What will run the module. Raises NotEquivalent if no input would be taken as things are."""
        facts, plan, modules = self._plan_for(module)
        if isinstance(plan, str):
            raise NotEquivalent(plan)
        weights = plan.weights(modules)
        name, first = next(iter(weights.items()), ("", None))
        if not weights:
            return plan.description
        if problem := tensor_problem(first):
            raise NotEquivalent(f"{name} {problem}")
        problem, hooks = self._children_problem(facts, modules, first.device)
        if problem := problem or hooks or plan.weights_problem(modules, first, weights):
            raise NotEquivalent(problem)
        return plan.description

    def prepare(self, module: nn.Module, inputs: tuple[Any, ...]) -> Ready | str:
        if module.training:  # passes with and without gradients must agree there
            return "it is in training mode"
        compiling = torch.compiler.is_dynamo_compiling()
        if compiling:  # our tracer cannot run inside torch's, but it can run beside it
            torch._dynamo.comptime.comptime(lambda ctx: real_value(ctx, "self")._plan_for(real_value(ctx, "module")))
        facts, plan, modules = self._plan_for(module, may_trace=not compiling)
        if isinstance(plan, str):
            return plan
        weights = plan.weights(modules)
        if problem := plan.problem(modules, weights, inputs):
            return problem
        problem, hooks = self._children_problem(facts, modules, getattr(inputs[0], "device", None))
        return problem or Ready(plan, modules, weights, hooks)

    def count(self, reason: str | None) -> None:
        """A compiled graph runs no Python, so there a call counts once, as it is compiled."""
        if not torch.compiler.is_dynamo_compiling():
            self.outcomes[reason] += 1
            return
        torch._dynamo.comptime.comptime(
            lambda ctx: real_value(ctx, "self").count(ctx.get_local("reason").as_python_constant())
        )

    def _run(self, ready: Ready, inputs: tuple[Any, ...]) -> Any:
        try:
            return ready.plan.run(ready.modules, ready.weights, self.batch_invariant, *inputs)
        except (TypeError, ValueError) as refusal:  # nothing has been written, and the original may have an answer
            return f"ffnkit refused an argument ({str(refusal).partition(':')[0]})"

    def _run_under_hooks(self, module: nn.Module, original: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        hooked = original(module, *inputs)
        ready = self.prepare(module, inputs)  # a hook may have changed anything
        ours = ready if isinstance(ready, str) else self._run(ready, inputs)
        if isinstance(ours, str):
            return hooked
        return unless_changed(ours, hooked, original(with_unhooked_children(module), *inputs))

    def forward(self, module: nn.Module, original: Callable[..., Any], arguments: Any, keywords: dict[str, Any]) -> Any:
        inputs = _positional(original, arguments, keywords) if keywords else arguments
        result: Any = "it was called with other arguments"
        if len(inputs) == self.kind.inputs:
            result = thread_problem(torch.compiler.is_dynamo_compiling()) or self.prepare(module, inputs)
        if isinstance(result, Ready):
            if result.hooks and result.weights and not torch.compiler.is_compiling():
                self.count(result.hooks)
                return self._run_under_hooks(module, original, inputs)
            result = result.hooks or self._run(result, inputs)
        if isinstance(result, str):
            self.count(result)
            return original(module, *arguments, **keywords)
        self.count(None)
        return result


def _positional(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of a method in order, or none if they do not simply continue the positional ones."""
    code = inspect.unwrap(function).__code__
    names = code.co_varnames[1 + len(arguments) : code.co_argcount]
    return (*arguments, *(keywords[name] for name in names)) if set(names) == set(keywords) else ()
