"""The `apm-tf` experiments other than the paper's tables. Each has a config of its name."""

from experiments.plan import ExperimentCommand, ExperimentPlan, Flags

_PHOTO_ATTACK = "pgd:200:start=photo:step=0.04:blur=1:open=3:backward=absent"
_WARP_ATTACK = "pgd:100:start=picture:step=0.01:blur=0.7:warp=60:open=6:goal=both:backward=absent"
_INRIA_ATTACKS = ("pgd:30", "pgd:30:start=picture:step=0.03")
_PUBLISHED_PATCHES = "patches/*/*.png"  # in $ADVDET_DATA


def plan_default(plan: ExperimentPlan) -> None:
    masknet = plan.add_command("train", "apm", [plan.name], {"split": "train"})
    flags = {"split": "train", "method": "certified"}
    certified = plan.add_command("train", "certified", ["default-certified"], flags)
    attacks = ["clean", "certify", "noise", "oracle", "pgd:30@none", "pgd:30:open=1", "worst:50"]
    defenses: Flags = {"defenses": ["none", masknet, certified], "attacks": attacks}
    _add_evaluation(plan, "evaluation", {"limit": 16, **defenses})


def plan_pedestrians(plan: ExperimentPlan) -> None:
    _add_training_and_evaluation(plan, {"split": "train"}, {"split": "test"})


def plan_coco(plan: ExperimentPlan) -> None:
    training, validation = (_get_coco_source(plan, subset) for subset in ("train2017", "val2017"))
    _add_training_and_evaluation(plan, {"data": training}, {"data": validation})


def plan_retinanet(plan: ExperimentPlan) -> None:
    detector = plan.add_command("finetune", "detector", ["retinanet-detector"])
    masknet = plan.add_command("train", "apm", [plan.name], {"detector": detector})
    defenses: Flags = {"defenses": ["none", masknet, "pretrained"]}
    _add_evaluation(plan, "evaluation", {"detector": detector, "limit": 16, **defenses})


def plan_detr(plan: ExperimentPlan) -> None:
    flags = {"defenses": ["none", "pretrained"], "attacks": ["clean", "noise", "pgd:30@none"]}
    _add_evaluation(plan, "plain", flags)
    _add_evaluation(plan, "audit", {})


def plan_patch(plan: ExperimentPlan) -> None:
    plan.add_command("patch", "", [plan.name])


def plan_comparison(plan: ExperimentPlan) -> None:
    masknet = plan.add_command("train", "paper", ["pedestrians"], {"validations": 1})
    sac = plan.add_command("train", "sac", ["sac"], _get_more_data_flags(plan))
    defenses: Flags = {"defenses": ["none", masknet, sac, f"{sac}+fill", "pretrained"]}
    _add_evaluation(plan, "evaluation", defenses)


def plan_audit(plan: ExperimentPlan) -> None:
    data_directory = plan.get_data_directory()
    # Without a match the pattern itself remains, and the input check reports it as missing.
    paths = sorted(data_directory.glob(_PUBLISHED_PATCHES)) or [data_directory / _PUBLISHED_PATCHES]
    baselines = ["clean", "noise"]
    patches = [f"patch:{path}" for path in paths]
    both_defenses: Flags = {"defenses": ["none", "pretrained"]}
    coco: Flags = {"data": _get_coco_source(plan, "val2017"), "threat": "per_image"}
    evaluations: dict[str, Flags] = {
        "published": {**both_defenses, "attacks": [*baselines, *patches]},
        "pennfudan": {"attacks": ["pgd:30@none", "worst:200"]},
        "longer": {"limit": 16, "attacks": [_PHOTO_ATTACK, f"{_WARP_ATTACK}@none"]},
        "coco": {**coco, **both_defenses, "attacks": baselines},
        "coco-audit": coco,
    }
    for name in "yolo-fastest", "mobilenet-yolov3":
        evaluations[name] = {"detector": name, "limit": 16, "attacks": [*baselines, _WARP_ATTACK]}
    for name, flags in evaluations.items():
        _add_evaluation(plan, name, flags)


def plan_inria_table(plan: ExperimentPlan) -> None:
    table = "apm-inria/table"
    defenses: dict[str, str | ExperimentCommand] = {"none": "none", "lgs": "lgs:30"}  # 40 px in 416
    for name, method in {"roc": "roc", "adv": "adv", "apm": "paper"}.items():
        configs = [table, f"apm-inria/{name}"]
        defenses[name] = plan.add_command("train", name, configs, {"method": method})
    defenses["certified"] = "certified"
    plain = list(_INRIA_ATTACKS)
    attacks = {
        "lgs": [*plain, "pgd:30@none"],
        "apm": [*plain, "pgd:30@none", "pgd:30:open=1"],
        # A step through all views would take ten times as long.
        "certified": [*(f"{attack}:views=2" for attack in plain), "pgd:30@none", "certify"],
    }
    for name, defense in defenses.items():
        flags: Flags = {
            "defenses": [defense],
            "attacks": ["clean", "noise", *attacks.get(name, plain)],
            "limit": 100,
        }
        plan.add_command("evaluate", f"scores/{name}", [table], flags)
    plan.add_report("report", plan.list_evaluations())


def plan_defense_training(plan: ExperimentPlan) -> None:
    plan.add_command("train", "", [plan.name], _get_more_data_flags(plan))


def plan_certified_training(plan: ExperimentPlan) -> None:
    directory = plan.get_data_directory()
    more_data = [
        f"coco:{directory}/voc_person/train.json",
        f"yolo:{directory}/coco_person",
        "pennfudan",
    ]
    flags: Flags = {"more_data": more_data, "val_data": _get_coco_source(plan, "train2017")}
    plan.add_command("train", "", [plan.name], flags)


def plan_detector_training(plan: ExperimentPlan) -> None:
    plan.add_command("finetune", "", [plan.name])


def _add_evaluation(plan: ExperimentPlan, name: str, flags: Flags) -> ExperimentCommand:
    return plan.add_command("evaluate", name, [plan.name], flags)


def _add_training_and_evaluation(
    plan: ExperimentPlan, training_flags: Flags, evaluation_flags: Flags
) -> None:
    masknet = plan.add_command("train", "apm", [plan.name], training_flags)
    _add_evaluation(plan, "evaluation", {**evaluation_flags, "defenses": ["none", masknet]})


def _get_coco_source(plan: ExperimentPlan, subset: str) -> str:
    return f"coco:{plan.get_data_directory()}/coco/annotations/instances_{subset}.json"


def _get_more_data_flags(plan: ExperimentPlan) -> Flags:
    people = f"yolo:{plan.get_data_directory()}/coco_person"
    return {"more_data": [people, _get_coco_source(plan, "train2017")]}
