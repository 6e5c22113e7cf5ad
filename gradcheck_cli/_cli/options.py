"""The commands and their options. Each command imports what it needs when it runs, so that `--help` is quick."""

from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 passed, 1 failed, 2 could not run, 3 inconclusive, 4 a fault of gradcheck-cli itself.",
)

# The headings of `--help`, by the names of the parameters. Other options say what to check.
HEADINGS = {
    "Searching and saving": ("search", "search_budget", "save"),
    "Verdict": ("ignore", "assume", "strict"),
    "Reports": ("format", "output", "verbose"),
    "Limits and scale": ("timeout", "max_memory", "jobs", "shard"),
    "Help": ("help",),
}


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {name: [] for name in ("Arguments", "What to check", *HEADINGS)}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, TyperArgument):
                sections["Arguments"].append((str(parameter.metavar), parameter.help or ""))
            else:
                headings = (heading for heading, names in HEADINGS.items() if parameter.name in names)
                sections[next(headings, "What to check")] += filter(None, [parameter.get_help_record(ctx)])
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def _codes(incomplete: str) -> list[str]:
    from .._model.codes import CODES

    return [code for code in CODES if code.startswith(incomplete)]


Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="TARGET", help="A bundled op, a file, a folder or a name in one.", show_default=False),
]
Device = Annotated[
    str | None,
    typer.Option(
        "--device", metavar="NAME", help="cpu (default), cuda[:N], mps, or sim: a simulated device that needs no GPU."
    ),
]
ScriptDevice = Annotated[
    str | None, typer.Option("--device", metavar="NAME", help="sim sends the script's .cuda() to a simulated device.")
]
Build = Annotated[
    list[str] | None,
    typer.Option(metavar="SETUP.PY", help="Build that package's C++ and CUDA extensions with checks. May be repeated."),
]
Seed = Annotated[int | None, typer.Option(metavar="N", help="The same seed gives the same report. Default: 0.")]
Keyword = Annotated[str | None, typer.Option("-k", metavar="TEXT", help="Only cases whose id contains TEXT.")]
Format = Annotated[
    str | None, typer.Option("--format", metavar="NAME", help="text (default), json, junit, github, html or patch.")
]
Outputs = Annotated[
    list[str] | None,
    typer.Option(metavar="[FORMAT:]PATH", help="Write a report there, or to stdout for -. May be repeated."),
]
Ignore = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CODE[:NAME]",
        autocompletion=_codes,
        help="Waive a code, everywhere or for one case, Function or parameter. "
        "inconclusive:NAME accepts that it cannot be judged. May be repeated.",
    ),
]
Assume = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KIND:NAME", help="Declare what a backward may assume, as in symmetric:Solve.a. May be repeated."
    ),
]
Strict = Annotated[bool | None, typer.Option("--strict/--no-strict", help="Warnings fail too.", show_default=False)]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Leave nothing out of the text report.")]


def _version(asked: bool) -> None:
    if asked:
        from .._front.commands.reporting import version

        typer.echo(f"gradcheck-cli {version()}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Is this PyTorch gradient right? If not, why, and on which line?

    Try `gradcheck-cli run psroi`, then `gradcheck-cli run psroi-faults`.
    """


@app.command(cls=GroupedHelp)
def run(
    targets: Targets = None,
    device: Device = None,
    build: Build = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="Cast floating inputs and parameters first.")
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="SPEC",
            help="One argument of a bare callable: 2x3x8x8, 4x10:float64, 4x10:0..1, 8:int64:0..4, 4x4:bool, "
            "a .npy, .npz, .pt or .safetensors file, or =LITERAL. End it in :const to leave it undifferentiated. "
            "NAME=SPEC makes it a keyword argument.",
        ),
    ] = None,
    order: Annotated[int | None, typer.Option(metavar="N", help="2 checks second derivatives too.")] = None,
    compile: Annotated[
        str | None,
        typer.Option(metavar="BACKEND", help="Also compare torch.compile with eager mode: aot_eager, inductor, ..."),
    ] = None,
    seed: Seed = None,
    search: Annotated[
        bool | None,
        typer.Option(
            "--search/--no-search",
            help="Vary the sizes, options and values of each case that passes, to find an input that fails.",
            show_default=False,
        ),
    ] = None,
    search_budget: Annotated[
        int | None, typer.Option(metavar="N", help="The most variants to try of one case. Default: 200.")
    ] = None,
    save: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Write each failing variant or call there as a case file.")
    ] = None,
    keyword: Keyword = None,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="For each case. Default: 300.")] = None,
    max_memory: Annotated[
        float | None, typer.Option(metavar="GIB", help="For each case. Default: 75% of the machine's.")
    ] = None,
    format: Format = None,
    output: Outputs = None,
    ignore: Ignore = None,
    assume: Assume = None,
    strict: Strict = None,
    jobs: Annotated[int | None, typer.Option(metavar="N", help="Worker processes. Default: 1.")] = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run the I-th of N shares of the cases.")] = None,
    verbose: Verbose = False,
) -> None:
    """Check the gradients of ops and cases.

    \b
    A TARGET is one of:
      psroi, all, psroi-faults     bundled ops; see `gradcheck-cli list`
      file.py, file.py::case_name  your case_* functions
      a folder                     every case_*.py and *_cases.py below it
      file.py::name, module:name   a bare callable, with --input

    Defaults come from [tool.gradcheck-cli] in pyproject.toml.
    """
    from .._front.commands import run as command

    flags = dict(targets=targets, device=device, dtype=dtype, order=order, seed=seed, keyword=keyword)  # noqa: C408
    flags |= {"search": search, "search_budget": search_budget, "save": save, "build": build}
    limits = {"timeout": timeout, "max_memory": max_memory, "jobs": jobs, "shard": shard}
    reports = {"format": format, "output": output, "ignore": ignore, "assume": assume, "strict": strict}
    raise typer.Exit(command.run({**flags, "compile": compile, **limits, **reports}, inputs or (), verbose=verbose))


@app.command(cls=GroupedHelp, context_settings={"allow_interspersed_args": False})
def diagnose(
    script: Annotated[
        str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.", show_default=False)
    ],
    args: Annotated[list[str] | None, typer.Argument(metavar="ARG", help="Its arguments.", show_default=False)] = None,
    is_module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module: run it as `python -m` does.")] = False,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Stop after N optimiser steps.")] = None,
    ranks: Annotated[
        int | None, typer.Option(metavar="N", help="Start N ranks, as torchrun --standalone does.")
    ] = None,
    save: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Write a failing custom-op call there as a case file.")
    ] = None,
    device: ScriptDevice = None,
    build: Build = None,
    seed: Seed = None,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="Off unless given.")] = None,
    max_memory: Annotated[float | None, typer.Option(metavar="GIB", help="Off unless given.")] = None,
    format: Format = None,
    output: Outputs = None,
    ignore: Ignore = None,
    assume: Assume = None,
    strict: Strict = None,
    verbose: Verbose = False,
) -> None:
    """Watch an unmodified training script for faults.

    It runs as under `python SCRIPT ARG...`. Options go before SCRIPT; what follows it is the script's own.
    """
    from .._front.commands import diagnose as command

    flags: dict[str, object] = {"steps": steps, "ranks": ranks, "save": save, "device": device, "seed": seed}
    flags |= {"timeout": timeout, "max_memory": max_memory, "build": build}
    reports = {"format": format, "output": output, "ignore": ignore, "assume": assume, "strict": strict}
    raise typer.Exit(command.diagnose(script, args or [], {**flags, **reports}, is_module=is_module, verbose=verbose))


@app.command(cls=GroupedHelp)
def compare(
    base: Annotated[
        str, typer.Argument(metavar="BASE", help="A command in quotes, or a recorded run.", show_default=False)
    ],
    changed: Annotated[
        str | None, typer.Argument(metavar="CHANGED", help="A command in quotes.", show_default=False)
    ] = None,
    record: Annotated[
        str | None, typer.Option(metavar="FILE", help="Run BASE alone, and store it there to compare later.")
    ] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Optimiser steps to compare. Default: 3.")] = None,
    device: ScriptDevice = None,
    build: Build = None,
    seed: Seed = None,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="For each run. Off unless given.")] = None,
    max_memory: Annotated[float | None, typer.Option(metavar="GIB", help="For each run. Off unless given.")] = None,
    format: Format = None,
    output: Outputs = None,
    ignore: Ignore = None,
    strict: Strict = None,
    verbose: Verbose = False,
) -> None:
    """Find where two training runs that should be the same first part.

    \b
    gradcheck-cli compare "train.py --batch 32" "train.py --batch 8 --accum 4"
    gradcheck-cli compare "train.py" "torchrun --nproc-per-node 2 train.py"
    gradcheck-cli compare --record cpu.run "train.py --device cpu"
    gradcheck-cli compare cpu.run "FUSED=1 python -m package.train"
    """
    from .._front.commands import compare as command

    flags = {"steps": steps, "device": device, "seed": seed, "timeout": timeout, "max_memory": max_memory}
    reports = {"format": format, "output": output, "ignore": ignore, "strict": strict}
    raise typer.Exit(command.compare(base, changed, record, {**flags, "build": build, **reports}, verbose=verbose))


@app.command("list")
def list_(targets: Targets = None, keyword: Keyword = None) -> None:
    """Show the bundled targets, or the cases that targets hold."""
    from .._front.commands.explain import list_bundled
    from .._front.commands.run import list_cases

    if targets:
        raise typer.Exit(list_cases(targets, keyword))
    list_bundled()


@app.command()
def explain(
    code: Annotated[
        str | None,
        typer.Argument(
            metavar="CODE", help="Without one, every code is listed.", show_default=False, autocompletion=_codes
        ),
    ] = None,
) -> None:
    """Say what a finding means, with a faulty and a mended example."""
    from .._front.commands import explain as command

    command.explain(code)
