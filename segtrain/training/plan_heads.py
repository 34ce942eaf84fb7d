"""The part of the plan that says how masks are drawn and scored. docs/training.md explains each rule."""

from typing import NamedTuple, TypeVar

from segtrain.config.options import AUTO, Auto, Options
from segtrain.config.run_config import ModelConfig
from segtrain.data.profile import Profile
from segtrain.data.records import OBJECT
from segtrain.errors import SegtrainError
from segtrain.model.spec import STOCK, ModelSpec
from segtrain.runtime.console import some
from segtrain.training.plan_view import AS_TRAINED, Choices, FirstHeads

BLURRED_CEILING = 0.995  # The outline head pays if a perfect mask head would reach less IoU than this on some class.
SMALL_MASK_POOL, MOST_EFFORT_WITH_SMALL_POOL = 7, 0.45
MASK_MARGIN = 0.05

Value = TypeVar("Value")


class Heads(NamedTuple):
    """These settings of `ModelConfig`."""

    mask_pool: int
    mask_margin: float
    outline_head: bool
    pixel_classes: list[str]
    balanced_rois: bool
    quality_scores: bool


def pixel_labels(options: Options, choices: Choices, profile: Profile, trained: FirstHeads | None) -> tuple[int, ...]:
    """Of the classes that the grid cannot show, and whose objects can be told apart without a detector."""
    names, asked = profile.class_names, options.model.pixel_classes
    planned = [names[label - 1] for label, shape in profile.shapes.items() if shape.separate]
    why = "too thin for the grid; each connected part is one object"
    # First weights that detect a class go on doing so. A nameless one may be any other object.
    detected = set()
    if trained and trained.knows_the_objects:
        others = OBJECT, *trained.spec.pixel_classes
        detected = {names[label - 1] for label, name in trained.known.items() if name not in others}
    if detected & set(planned):
        planned, why = [name for name in planned if name not in detected], AS_TRAINED
    elif not planned:
        why = "only for thin classes whose objects do not touch"
    if planned and options.model.outline_head is False:
        planned, why = [], "they would need the outline head"
    as_text: list[str] | Auto = AUTO if asked == AUTO else [str(name) for name in asked]  # A name may be a number.
    chosen: list[str] = _on_the_fast_engine(options, choices, "model.pixel_classes", as_text, [], planned, why)
    if unknown := [name for name in chosen if name not in names]:
        raise SegtrainError(f"model.pixel_classes names {some(unknown)}. The data's classes are: {some(names, 20)}.")
    if chosen and options.model.outline_head is False:
        raise SegtrainError("model.pixel_classes needs the outline head. Leave model.outline_head=false out.")
    return tuple(label for label, name in enumerate(names, 1) if name in chosen)


def plan_heads(
    options: Options,
    choices: Choices,
    profile: Profile,
    from_pixels: tuple[int, ...],
    trained: ModelSpec | None,
    effort: float,
) -> Heads:
    """A mask head that is `trained` already keeps the RoIs that it knows."""
    asked = options.model

    def choose(name: str, planned: Value, why: str) -> Value:
        return _on_the_fast_engine(
            options, choices, f"model.{name}", getattr(asked, name), getattr(STOCK, name), planned, why
        )

    pool, why_pool = STOCK.mask_pool, "stock's"
    if effort <= MOST_EFFORT_WITH_SMALL_POOL and asked.engine == "fast":
        pool, why_pool = SMALL_MASK_POOL, "a quarter of the cost of stock's 14, which longer runs get"
    margin, why_margin = MASK_MARGIN, "lets a mask mend a box that is too tight"
    if trained:
        pool, margin = trained.mask_pool, trained.mask_margin
        why_pool = why_margin = AS_TRAINED
    return Heads(
        mask_pool=choices.choose("model.mask_pool", asked.mask_pool, pool, why_pool),
        mask_margin=choose("mask_margin", margin, why_margin),
        outline_head=choose("outline_head", *_outline_head(profile, from_pixels, trained)),
        pixel_classes=[profile.class_names[label - 1] for label in from_pixels],
        balanced_rois=choose("balanced_rois", True, "rare classes and missed objects get their share"),
        quality_scores=choose("quality_scores", True, "ranks well-fitting objects first"),
    )


def thin_warnings(profile: Profile, model: ModelConfig) -> list[str]:
    """If the user's settings leave classes to a grid that cannot show them."""
    names = profile.class_names
    thin = [f"{names[label - 1]} {shape.area_ceiling:.2f}" for label, shape in profile.shapes.items() if shape.thin]
    if model.outline_head or not thin:
        return []
    return [
        f"Some objects are too thin for 28 x 28 masks. A perfect model would reach a mean IoU of: {some(thin, 12)}. "
        "model.outline_head=true lifts that limit, with the default engine."
    ]


def _outline_head(profile: Profile, from_pixels: tuple[int, ...], trained: ModelSpec | None) -> tuple[bool, str]:
    if from_pixels:
        return True, "it draws the classes that are taken from the pixels"
    if trained and trained.outline_head:
        return True, "the first weights have one"
    ceiling = min((shape.ceiling for shape in profile.shapes.values()), default=1.0)
    return ceiling < BLURRED_CEILING, f"on a 28 x 28 grid, the worst class could reach an IoU of {ceiling:.3f}"


def _on_the_fast_engine(
    options: Options, choices: Choices, key: str, asked: Value | Auto, stock: Value, planned: Value, why: str
) -> Value:
    """Choose a setting of which the stock engine has only the `stock` value."""
    if options.model.engine == "fast":
        return choices.choose(key, asked, planned, why)
    if asked not in (AUTO, stock):
        raise SegtrainError(f"{key} is for model.engine=fast. Leave it out.")
    return choices.choose(key, asked, stock, "the stock engine has no other")
