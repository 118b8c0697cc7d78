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
    return TEMPLATES.get_template("card.md").render(bundle=bundle, base=base)
