"""The model card that goes into every bundle."""

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from memetag.models.bundles.bundle import Bundle

TEMPLATES = Environment(
    loader=PackageLoader("memetag.trainer"),
    autoescape=select_autoescape(["html"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def model_card(bundle: Bundle, base: Bundle | None) -> str:
    kept = base and bundle.manifest.checksums.items() & base.manifest.checksums.items()
    return TEMPLATES.get_template("card.md").render(
        name=bundle.name,
        m=bundle.manifest,
        kept=sorted(name for name, _ in kept or ()),
        base=base and base.name,
    )
