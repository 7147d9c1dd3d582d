"""A trained defense's files in a run directory."""

from pathlib import Path

from advdet.errors import UserError
from advdet.nn.graph_model import GraphModel
from advdet.nn.serialization import load_network, save_network
from apm_tf.defenses.hard_mask import HardMaskDefense
from apm_tf.defenses.inpainting import Inpainter
from apm_tf.defenses.masknet import SoftMaskDefense
from apm_tf.defenses.sac import SegmentAndComplete

MASKNET_FILE, INPAINTER_FILE = "masknet.npz", "fill.npz"
_MASK_TYPES = {SoftMaskDefense: "soft", HardMaskDefense: "hard", SegmentAndComplete: "sac"}

type TrainedDefense = SoftMaskDefense | HardMaskDefense


def save_defense(directory: Path, defense: TrainedDefense) -> None:
    """Write the mask network last, so that a directory with it is complete."""
    if isinstance(defense, HardMaskDefense) and defense.inpainter:
        save_network(directory / INPAINTER_FILE, defense.inpainter.network)
    save_network(directory / MASKNET_FILE, defense.network, mask=_MASK_TYPES[type(defense)])


def read_inpainter(directory: Path) -> Inpainter:
    return Inpainter(load_network(directory / INPAINTER_FILE)[0].freeze())


def read_defense(directory: Path) -> TrainedDefense:
    """Read a frozen defense.

    Raises:
        UserError: A file is missing or malformed, or is of a later version.
    """
    network, description = load_network(directory / MASKNET_FILE)
    match description.get("mask", "soft"):
        case "soft":
            return SoftMaskDefense(network.freeze())
        case "hard":
            return HardMaskDefense(network.freeze(), read_inpainter(directory))
        case "sac":
            return SegmentAndComplete(network.freeze(), None)
    raise UserError(f"{directory / MASKNET_FILE} has an unknown mask type; upgrade advdet.")


def list_networks(defense: TrainedDefense) -> list[GraphModel]:
    """Return the mask network, and then any inpainting network."""
    inpainter = defense.inpainter if isinstance(defense, HardMaskDefense) else None
    return [defense.network, inpainter.network] if inpainter else [defense.network]
