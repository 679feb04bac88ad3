"""Seeded random slides with lesions and detections, at 7.776 µm/px."""

import numpy as np

MPP = 0.243 * 32


def random_case(seed):
    """Return eight slides, each as a tumour mask and rows of score, x and y in its pixels."""
    rng, slides = np.random.default_rng(seed), []
    y, x = np.indices((300, 400))
    for _ in range(8):
        mask = np.zeros(x.shape, bool)
        for _ in range(rng.choice([0, 2, 5, 9])):
            across, down, wide, high = rng.uniform(0, 400), rng.uniform(0, 300), *np.exp(rng.uniform(0, 3.8, 2))
            distance = ((x - across) / wide) ** 2 + ((y - down) / high) ** 2
            mask |= (distance < 1) & (distance > rng.choice([-1, 0.5]))
        near = np.argwhere(mask)[:, ::-1]
        near = near[rng.integers(len(near), size=30)] + rng.integers(-7, 8, (30, 2)) if len(near) else near
        places = np.vstack([near, rng.integers(0, 400, (rng.integers(12), 2))]).clip(0, [399, 299])
        slides.append((mask, np.column_stack([rng.uniform(0.01, 1, len(places)).round(2), places])))
    return slides
