"""`memetag models`."""

from pathlib import Path
from typing import Annotated

import typer

from memetag.cli.options import with_settings
from memetag.cli.output import print_table, printable, progress, stderr
from memetag.cli.training import Images, Split, print_comparisons
from memetag.models.bundles.registry import Registry
from memetag.models.errors import BundleError, SetupError
from memetag.models.post import utc_milliseconds
from memetag.models.settings import ModelSettings, PolicySettings, RegistrySettings, RuntimeSettings

models = typer.Typer(rich_markup_mode=None)

_BUNDLE = "A bundle's folder, or its name in the registry."


@models.command("list")
@with_settings
def list_bundles(
    settings: RegistrySettings,
    history: Annotated[bool, typer.Option("--history", help="Every change, in order.")] = False,
) -> None:
    """List the bundles, and check each one's files.

    The exit status is 1 if one is damaged.
    """
    registry = _registry(settings)
    state = registry.state()
    if history:
        for event in state.history:
            print(printable(f"{utc_milliseconds(event.at)}  {event.action:<8}  {event.bundle}"))
        return
    added = {e.bundle: utc_milliseconds(e.at) for e in state.history if e.action == "add"}
    roles = dict.fromkeys(state.earlier[-1:], "previous")
    roles |= {state.shadow or "": "shadow", state.current or "": "current"}
    table = [["ROLE", "ADDED", "REVIEW AT", "NAME"]]
    for name in state.bundles:
        try:
            limits = registry.open(name).manifest.thresholds
            review = ",".join(f"{score}={limit:.3f}" for score, limit in limits.items())
        except BundleError as error:
            review = "DAMAGED"
            stderr.print(printable(str(error)))
        table.append([roles.get(name, "-"), added.get(name, "-"), review, name])
    print_table(table)
    if not state.current:
        stderr.print("Nothing is promoted yet, so workers run the default bundle.")
    raise typer.Exit(int(any(row[2] == "DAMAGED" for row in table)))


@models.command()
@with_settings
def add(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle's folder.")],
    settings: RegistrySettings,
) -> None:
    """Copy a bundle into the registry, and print its name. No worker runs it yet."""
    print(printable(_registry(settings).add(bundle)))


@models.command()
@with_settings
def shadow(
    settings: RegistrySettings,
    bundle: Annotated[str | None, typer.Argument(metavar="BUNDLE", help=_BUNDLE)] = None,
    off: Annotated[bool, typer.Option("--off", help="Stop shadowing.")] = False,
) -> None:
    """Have the workers score live posts with a candidate too, with no effect on decisions."""
    if bool(bundle) == off:
        raise SetupError("Give either a bundle or --off.")
    registry = _registry(settings)
    name = registry.add(registry.find(bundle)) if bundle else None
    registry.set_shadow(name)
    print(printable(f"{name or 'No bundle'} is in shadow."))


@models.command()
@with_settings
def promote(
    bundle: Annotated[str, typer.Argument(metavar="BUNDLE", help=_BUNDLE)],
    settings: RegistrySettings,
    policy: PolicySettings,
    runtime: RuntimeSettings,
    data: Annotated[
        list[Path] | None,
        typer.Argument(metavar="DATA", help="The evaluation set, as for `memetag eval`."),
    ] = None,
    split: Split = "test",
    images: Images = None,
    force: Annotated[
        bool, typer.Option("--force", help="Promote it even if it is worse, or with no data.")
    ] = False,
) -> None:
    """Make a bundle current, unless it ranks worse, catches less or has more false positives.

    Give the policy that the workers run. The exit status is 1 if the bundle is refused.
    """
    registry = _registry(settings)
    source = registry.find(bundle)

    from memetag.trainer.data.datasets import read_split
    from memetag.trainer.evaluate import promotion

    examples = read_split(data, split, images or []) if data else []
    both = ModelSettings(**dict(policy), **dict(runtime))
    name, comparisons = promotion.promote(registry, source, examples, both, progress, force=force)
    print_comparisons(comparisons)
    objections = ", and ".join(o for c in comparisons for o in c.objections)
    if objections and not force:
        stderr.print(printable(f"Refused: {name} {objections}. --force overrules this."))
        raise typer.Exit(1)
    despite = f", although it {objections}" if objections else ""
    print(printable(f"{name} is current{despite}."))


@models.command()
@with_settings
def rollback(settings: RegistrySettings) -> None:
    """Undo the last promotion. Run it again to go further back."""
    print(printable(f"{_registry(settings).rollback()} is current."))


def _registry(settings: RegistrySettings) -> Registry:
    if not settings.registry:
        raise SetupError("Give the workers' registry folder as --registry or MEMETAG_REGISTRY.")
    return Registry(settings.registry)
