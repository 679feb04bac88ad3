"""Ways in which a scan differs from an ordinary one. Each takes RGB pixels as floats, and returns such."""

import io

import numpy as np
from PIL import Image
from scipy import ndimage

HAEMATOXYLIN, EOSIN, DAB = (0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (0.27, 0.57, 0.78)  # optical densities
METHYL_BLUE, PONCEAU, LIGHT_GREEN = (0.80, 0.59, 0.11), (0.10, 0.74, 0.67), (0.85, 0.30, 0.43)
WHITE = 243


def eight_bit(pixels):
    return np.rint(pixels).clip(0, 255).astype(np.uint8)


def scaled(*factors):
    return lambda pixels: pixels * np.float32(factors)


def saturated(share):
    def change(pixels):
        grey = (pixels @ np.float32([0.299, 0.587, 0.114]))[..., None]
        return grey + share * (pixels - grey)

    return change


def stained(strength):
    """Scale the optical densities, but not the noise of the glass."""
    return lambda pixels: pixels * np.minimum(np.maximum(pixels, 1) / (WHITE - 8 * (strength > 1)), 1) ** (strength - 1)


def restained(nuclei, stroma):
    def change(pixels):
        densities = -np.log(np.maximum(pixels, 1) / WHITE)
        amounts = (densities @ np.linalg.pinv([HAEMATOXYLIN, EOSIN])).clip(0)
        return WHITE * np.exp(-amounts @ np.array([nuclei, stroma]))

    return change


def vignetted(*losses):
    def change(pixels):
        y, x = np.meshgrid(*(np.linspace(-1, 1, length) for length in pixels.shape[:2]), indexing="ij")
        return pixels * (1 - (x**2 + y**2)[..., None] / 2 * losses)

    return change


def lit_from_the_left(*losses):
    return lambda pixels: pixels * (1 - np.linspace(0, 1, pixels.shape[1])[:, None] * losses)


def noisy(deviation):
    return lambda pixels: pixels + np.random.default_rng(0).normal(0, deviation, pixels.shape)


def jpeg(quality):
    def change(pixels):
        Image.fromarray(eight_bit(pixels)).save(packed := io.BytesIO(), "jpeg", quality=quality)
        return np.asarray(Image.open(packed), np.float32)

    return change


def bordered(colour):
    """Add a strip on the right, half as wide as the picture."""
    return lambda pixels: np.hstack([pixels, np.full((len(pixels), pixels.shape[1] // 2, 3), colour)])


def both(*changes):
    def change(pixels):
        for one in changes:
            pixels = one(pixels)
        return pixels

    return change


def with_pen(pixels, stroke, colour, opacity=None):
    """Draw on a mask, with soft edges. Without an `opacity`, the ink filters the light as a dye does."""
    cover = ndimage.gaussian_filter(stroke.astype(np.float32), 1)[..., None]
    if opacity is None:
        return pixels * (np.float32(colour) / WHITE) ** cover
    return pixels + opacity * cover * (colour - pixels)


GREY, PINK = saturated(0), scaled(1, 0.85, 0.95)
CHANGES = {
    "unchanged": {"as it is": both()},
    "colour cast": {
        "green 0.93": scaled(1, 0.93, 1),
        "magenta": scaled(1, 0.8, 1),
        "yellow": scaled(1, 1, 0.8),
        "cyan": scaled(0.8, 1, 1),
        "blue": scaled(0.8, 0.85, 1),
        "red": scaled(1, 0.8, 0.8),
        "green": scaled(0.85, 1, 0.85),
    },
    "exposure": {
        "dim": scaled(0.6),
        "very dim": scaled(0.35),
        "dim and pink": both(PINK, scaled(0.6)),
        "bright": scaled(1.1),
        "bright and pink": both(PINK, scaled(1.12)),
    },
    "grey": {
        "grey": GREY,
        "nearly grey": saturated(0.1),
        "dull": saturated(0.25),
        "sepia": both(GREY, scaled(1, 0.93, 0.82)),
        "dim grey": both(GREY, scaled(0.6)),
        "noisy grey": both(GREY, noisy(3), jpeg(70)),
    },
    "strength of stain": {"faded": stained(0.3), "faded and pink": both(stained(0.3), PINK), "dense": stained(2.5)},
    "uneven light": {
        "vignette": vignetted(0.35),
        "tinted vignette": vignetted(0.15, 0.3, 0.2),
        "tinted slope": lit_from_the_left(0.05, 0.2, 0.1),
        "grey vignette": both(GREY, vignetted(0.35)),
        "bright vignette": both(vignetted(0.3), scaled(1.12)),
    },
    "noise": {"JPEG": both(noisy(3), jpeg(40)), "noisy": noisy(6), "noisy and pink": both(PINK, noisy(4), jpeg(75))},
    "unscanned area": {
        "white beside pale pink": both(scaled(1, 0.93, 0.97), bordered(255)),
        "white beside magenta": both(scaled(1, 0.88, 1), bordered(255)),
        "white beside yellow, JPEG": both(scaled(1, 0.97, 0.85), bordered(255), jpeg(80)),
        "white beside dim grey": both(GREY, scaled(0.8), bordered(255)),
    },
    "other stain": {
        "IHC": restained(np.multiply(HAEMATOXYLIN, 0.5), DAB),
        "blue trichrome": restained(PONCEAU, np.multiply(METHYL_BLUE, 1.5)),
        "green trichrome": restained(PONCEAU, LIGHT_GREEN),
    },
}
PENS = {
    "green": (40, 140, 90),
    "pale green": (150, 205, 180),
    "blue": (30, 60, 180),
    "navy": (20, 30, 100),
    "pale blue": (150, 180, 230),
    "red": (205, 35, 40),
    "black": (35, 32, 40),
    "grey": (110, 108, 112),
}


def stroke_across(shape, width=40):
    """Return the mask of a slanting stroke from the left edge to the right."""
    y, x = np.indices(shape)
    return np.abs(y - 0.3 * shape[0] - 0.2 * x) < width / 2
