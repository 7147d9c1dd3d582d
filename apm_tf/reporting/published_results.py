"""The results published by Chiang, Chan and Wu (2021): mAP in percent, unless noted."""

from apm_tf.reporting.result_index import OBJECTS, PEOPLE

type ScoresByDefense = dict[str, tuple[float, ...]]

ATTACK_STEP_COUNTS = {OBJECTS: (10, 20, 30), PEOPLE: (10, 30, 50, 100)}

# Tables 1 and 2: clean, noise, and then each of ATTACK_STEP_COUNTS.
DEFENSE_SCORES: dict[str, ScoresByDefense] = {
    OBJECTS: {
        "none": (52.3, 48.1, 34.7, 29.1, 26.1),
        "roc": (34.9, 31.2, 20.2, 17.2, 15.7),
        "lgs": (48.9, 45.4, 44.4, 44.1, 44.0),
        "adv": (51.6, 49.4, 45.4, 43.3, 41.9),
        "apm": (52.0, 48.5, 47.4, 46.8, 46.8),
    },
    PEOPLE: {
        "none": (87.4, 84.9, 6.0, 0.5, 0.0, 0.0),
        "roc": (85.1, 82.3, 2.6, 0.0, 0.0, 0.0),
        "lgs": (86.7, 86.0, 78.1, 75.4, 75.0, 73.3),
        "adv": (88.9, 95.4, 90.1, 77.8, 67.8, 48.6),
        "apm": (87.8, 92.2, 90.1, 89.4, 88.6, 88.3),
    },
}

# Tables 3 and 4: the same rows with high-frequency patches, then the low-frequency attacks.
FREQUENCY_SCORES: dict[str, dict[str, tuple[tuple[float, ...], ...]]] = {
    OBJECTS: {
        "none": (DEFENSE_SCORES[OBJECTS]["none"], (40.2, 37.2, 35.6)),
        "lgs": ((48.9, 45.4, 44.4, 43.9, 44.2), (42.3, 40.6, 39.5)),
        "apm-tv": ((52.2, 48.9, 47.7, 46.8, 46.6), (47.3, 46.9, 46.3)),
    },
    PEOPLE: {
        "none": (DEFENSE_SCORES[PEOPLE]["none"], (52.4, 7.3, 3.4, 1.7)),
        "lgs": (DEFENSE_SCORES[PEOPLE]["lgs"], (78.1, 69.4, 63.1, 58.5)),
        "apm-tv": ((82.9, 91.5, 90.3, 89.6, 89.5, 88.8), (89.8, 89.6, 89.3, 89.0)),
    },
}

# Table 5, on a V100: inference in milliseconds, and training in minutes.
TIMES: dict[str, dict[str, tuple[int, int | None]]] = {
    OBJECTS: {"roc": (119, 2280), "lgs": (4724, None), "adv": (3021, 340), "apm": (204, 4320)},
    PEOPLE: {"roc": (96, 10), "lgs": (371, None), "adv": (29, 33), "apm": (24, 15)},
}

# Table 6, by the attack step count N in training: clean, and then each of LONG_ATTACK_STEP_COUNTS.
LONG_ATTACK_STEP_COUNTS = (50, 100, 200, 300)
LONG_ATTACK_SCORES = {
    50: {"adv": (82.3, 97.4, 73.7, 65.0, 56.8), "apm": (83.3, 87.4, 85.0, 84.4, 84.4)},
    80: {"adv": (84.0, 97.6, 97.6, 67.2, 68.3), "apm": (83.0, 86.2, 86.1, 84.2, 82.9)},
}

# Table 7: clean, noise, 10 and 30 steps, with the detector fixed and then tunable.
TUNING_SCORES = {
    OBJECTS: {"apm": (52.0, 48.5, 47.4, 46.8), "apm-tunable": (51.1, 48.8, 47.9, 47.2)},
    PEOPLE: {"apm-fixed": (83.0, 84.7, 83.7, 82.0), "apm": (87.8, 92.2, 90.1, 89.4)},
}

# Table 8, at 50 steps: the threat model and the score of each column.
UNSEEN_THREAT_SCORES = {
    "Seen": (PEOPLE, 88.6),
    "At the bottom": (f"{PEOPLE}:place=bottom", 81.7),
    "Half the side": (f"{PEOPLE}:size=0.4", 82.5),
    "An eighth larger": (f"{PEOPLE}:size=0.9", 82.3),
    "2:1": (f"{PEOPLE}:aspect=2.0", 81.0),
}

FEATURE_DISTANCE = {"attacked": 1.381, "defended": 0.286}  # section 4.6
