"""The paper's three classes, which most test cohorts have."""

from wsilab.labels.classes import PAPER_CLASSES, Classes

PAPER = Classes.of(PAPER_CLASSES)
OTHER, CANCER, NORMAL = range(3)
