"""The figures that the two papers print, and what is known of how they were measured."""

import dataclasses

from hst_jax.data.sources.known import POLYP_TEST_SETS

Figures = tuple[float | None, ...]  # one for each metric; None where the paper gives none


@dataclasses.dataclass(frozen=True)
class PaperTable:
    source: str
    model: str  # the preset of the paper's own model
    metrics: tuple[str, ...]
    # By model or ablation preset, then by test set ("" where there is one).
    figures: dict[str, dict[str, Figures]]
    caveats: tuple[str, ...]
    protocols: tuple[str, ...] = ("standard",)
    size: int | None = None  # where the paper scores on a square
    digits: int = 3  # that the paper prints of an overlap score


AVERAGE = "Average of sets"

_HST_MRF = "HST-MRF (arXiv 2304.04614)"
_MT_UNET = "Multi-transformer U-Net (PeerJ 12:e17005)"
_OVERLAP = ("dice", "iou", "recall", "precision")
_UNSTATED_PROTOCOL = "The paper states neither its threshold nor the size at which it scores."
_SECOND_PAPER = (
    "The paper's random 9:1 split is not published, so ours has other test images.",
    "The paper scores at 512 px, but does not say how it averages, which HD95 rule it uses, or "
    "what an empty mask scores.",
    "The model is a reconstruction: the paper gives no code or hyper-parameters.",
    "Only the figures in the paper's running text are listed, not those of its tables alone.",
)
_CROSS_SETS = (*POLYP_TEST_SETS, AVERAGE)  # in the order of the paper's columns


def _one_set(**rows: Figures) -> dict[str, dict[str, Figures]]:
    return {preset: {"": figures} for preset, figures in rows.items()}


def _cross_sets(dice: Figures, iou: Figures) -> dict[str, Figures]:
    return dict(zip(_CROSS_SETS, zip(dice, iou, strict=True), strict=True))


NO_PAPER = PaperTable(source="", model="", metrics=(*_OVERLAP, "hd95"), figures={}, caveats=())
PAPER_TABLES = {
    "kvasir": PaperTable(
        source=f"{_HST_MRF}, tables 1 and 4",
        model="hst_mrf",
        metrics=_OVERLAP,
        figures=_one_set(
            hst_mrf=(0.914, 0.863, 0.939, 0.915),
            unet=(0.783, 0.684, 0.808, 0.828),
            swin_unet=(0.890, 0.825, 0.906, 0.906),
            no_ape=(0.908, 0.856, None, None),
            no_hst=(0.891, 0.833, None, None),
            no_mbp=(0.893, 0.836, None, None),
            no_sca=(0.899, 0.844, None, None),
            max_avg_ca=(0.902, 0.847, None, None),
            one_rf=(0.877, 0.816, None, None),
        ),
        caveats=(
            "The paper does not list its test images; ours are the data set's own 880/120 lists.",
            _UNSTATED_PROTOCOL,
        ),
    ),
    "clinicdb": PaperTable(
        source=f"{_HST_MRF}, tables 1 and 4",
        model="hst_mrf",
        metrics=_OVERLAP,
        figures=_one_set(
            hst_mrf=(0.949, 0.918, 0.952, 0.953),
            unet=(0.872, 0.804, 0.868, 0.917),
            swin_unet=(0.906, 0.849, 0.918, 0.907),
            no_ape=(0.941, 0.907, None, None),
            no_hst=(0.931, 0.890, None, None),
            no_mbp=(0.910, 0.866, None, None),
            no_sca=(0.923, 0.880, None, None),
            max_avg_ca=(0.938, 0.901, None, None),
            one_rf=(0.897, 0.847, None, None),
        ),
        caveats=(
            "The paper does not list its test frames; ours are those of PraNet's split.",
            _UNSTATED_PROTOCOL,
        ),
    ),
    "polyp_cross": PaperTable(
        source=f"{_HST_MRF}, table 2",
        model="hst_mrf",
        metrics=("dice", "iou"),
        figures={
            "hst_mrf": _cross_sets(
                dice=(0.935, 0.940, 0.833, 0.902, 0.778, 0.879),
                iou=(0.894, 0.905, 0.774, 0.846, 0.725, 0.829),
            ),
            "unet": _cross_sets(
                dice=(0.818, 0.823, 0.512, 0.398, 0.710, 0.652),
                iou=(0.746, 0.755, 0.444, 0.335, 0.626, 0.581),
            ),
            "swin_unet": _cross_sets(
                dice=(0.896, 0.899, 0.759, 0.850, 0.681, 0.817),
                iou=(0.835, 0.836, 0.666, 0.764, 0.586, 0.737),
            ),
        },
        caveats=(
            _UNSTATED_PROTOCOL,
            "Its table mixes in rows of the pranet protocol: PraNet's 0.899 on ClinicDB is what "
            "that model's maps score under it. Ours are given under both protocols.",
            "The paper calls CVC-300 EndoScene. Its U-Net row may have that set and ETIS swapped.",
        ),
        protocols=("standard", "pranet"),
    ),
    "isic2018": PaperTable(
        source=f"{_HST_MRF}, table 3",
        model="hst_mrf",
        metrics=_OVERLAP,
        figures=_one_set(
            hst_mrf=(0.919, 0.870, 0.913, 0.947),
            unet=(0.674, 0.549, 0.708, None),
            swin_unet=(0.897, 0.829, 0.903, 0.920),
        ),
        caveats=("The paper's five folds are not published, so ours differ.", _UNSTATED_PROTOCOL),
    ),
    "covid_ct": PaperTable(
        source=_MT_UNET,
        model="mt_unet",
        metrics=("dice", "hd95"),
        figures=_one_set(mt_unet=(0.8818, 9.47), swin_unet=(0.8710, None)),
        caveats=_SECOND_PAPER,
        size=512,
        digits=4,
    ),
    "chest_xray": PaperTable(
        source=_MT_UNET,
        model="mt_unet",
        metrics=("dice", "hd95"),
        figures=_one_set(mt_unet=(0.9801, None)),
        caveats=_SECOND_PAPER,
        size=512,
        digits=4,
    ),
}
