"""Autotune with nothing to time. The checks say which config wins, and whether trial runs come first."""

from collections.abc import Mapping, Sequence
from typing import Any

from ....util.source import Site
from ... import kernels
from ...kernels import Rejected, Tuning
from .launch import tuned_by


def _site(tuner: Any) -> Site:
    """Return the line of the first decorator of an autotuned kernel."""
    code = tuner.base_fn.__code__
    return Site(code.co_filename, code.co_firstlineno, code.co_name)


def _described(config: Any) -> str:
    return ", ".join(f"{name}={value}" for name, value in config.kwargs.items())


def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `Autotuner.run`, launching the config that the checks have chosen.

    The autotuner's cache is left alone, in case a real GPU runs the kernel later.
    """
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    try:
        offered = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
        distinct: dict[str, Any] = {}
        for config in offered:
            distinct.setdefault(_described(config), config)
        configs, site, choice = list(distinct.values()), _site(tuner), kernels.current().conditions.choice
        first = choice[1] % len(configs) if choice and choice[0] == site else 0
        *others, last = configs[first:] + configs[:first]
        for config in others:
            try:
                return _with_config(tuner, config, offered, len(configs), args, kwargs)
            except Rejected as error:
                if not error.rejection.is_tolerated:
                    raise
        return _with_config(tuner, last, offered, len(configs), args, kwargs)
    finally:
        tuner.nargs = None


def _with_config(
    tuner: Any, config: Any, offered: Sequence[Any], choices: int, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    named = {**tuner.nargs, **kwargs, **config.all_kwargs()}

    def launch(*, is_trial: bool) -> Any:
        if config.pre_hook is not None:
            config.pre_hook(named)
        if is_trial:
            tuner.pre_hook(named)
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    tuner.best_config = config
    if len(offered) == 1:
        return launch(is_trial=False)
    with tuned_by(Tuning(_site(tuner), _described(config), choices)):
        if _is_due(tuner, named):  # one trial run shows what many would
            launch(is_trial=True)
            tuner.post_hook(named, exception=None)
            tuner.pre_hook(named, reset_only=True)
        return launch(is_trial=False)


def _is_due(tuner: Any, named: Mapping[str, Any]) -> bool:
    """Whether to make a trial run now: the checks ask for one, and these keys have not had theirs."""
    kernel_log = kernels.current()
    if kernel_log.conditions.tuned != _site(tuner):
        return False
    key = repr([named.get(name) for name in tuner.keys] + [getattr(v, "dtype", None) for v in named.values()])
    is_new = key not in kernel_log.tuned
    kernel_log.tuned.add(key)
    return is_new
