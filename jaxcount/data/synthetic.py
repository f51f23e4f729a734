"""A synthetic flock: overlapping birds of varied size and color, on cluttered ground under uneven light."""

import numpy as np
from PIL import Image, ImageDraw

from jaxcount.data.images import ImageSource
from jaxcount.data.sample import Dataset, Sample

BIRD_COLORS = np.array([(238, 234, 224), (214, 178, 120), (150, 88, 48), (48, 44, 48), (160, 160, 168)])
SUPERSAMPLING = 2
MOVING_FRACTION = 0.7


def generate_flock(
    sizes: tuple[int, int, int] = (200, 40, 40), shape: tuple[int, int] = (128, 192), seed: int = 0
) -> Dataset:
    """Returns a dataset in which each scene has its own random stream.

    Args:
        sizes: The number of training, validation and test samples.
        shape: The height and width of the images.
    """
    train, validation, test = (
        [
            generate_scene(f"synthetic/{name}/{index}", shape, np.random.default_rng([seed, split, index]))
            for index in range(size)
        ]
        for split, (name, size) in enumerate(zip(("train", "validation", "test"), sizes, strict=True))
    )
    return Dataset("synthetic", train, validation, test, format="synthetic")


def generate_scene(
    name: str, shape: tuple[int, int], rng: np.random.Generator, bird_count: int | None = None
) -> Sample:
    """Returns one sample of height and width `shape`. By default, the count is random and proportional to the area."""
    canvas, points = _render_background(shape, rng), _sample_points(shape, rng, bird_count)
    for point in points:
        _draw_bird(ImageDraw.Draw(canvas), point, *_sample_appearance(rng))
    return Sample(_finalize_image(name, canvas, _sample_lighting(shape, rng), rng), points.astype(np.float32))


def generate_clip(
    name: str, camera: int, frame_count: int, shape: tuple[int, int], rng: np.random.Generator
) -> tuple[list[Sample], np.ndarray]:
    """Generates a clip of birds that stand still or move in a straight line, and are reflected at the borders.

    Args:
        camera: Seeds the background and the lighting.

    Returns:
        One sample per frame, and velocities of shape (frame_count, bird_count, 2) in pixels per frame.
    """
    camera_rng, extent = np.random.default_rng([camera, *shape]), np.array(shape[::-1])
    background, lighting = _render_background(shape, camera_rng), _sample_lighting(shape, camera_rng)
    starts = _sample_points(shape, rng, None)
    appearances = [_sample_appearance(rng) for _ in starts]
    speeds = rng.uniform(1, 4, len(starts)) * (rng.random(len(starts)) < MOVING_FRACTION)
    velocities = (speeds * [heading for _, heading, _ in appearances]).view(float).reshape(-1, 2)
    unfolded = (starts + np.arange(frame_count)[:, None, None] * velocities) % (2 * extent)
    samples = []
    for number, points in enumerate(extent - np.abs(extent - unfolded), 1):
        canvas = background.copy()
        for point, appearance in zip(points, appearances, strict=True):
            _draw_bird(ImageDraw.Draw(canvas), point, *appearance)
        image = _finalize_image(f"{name}/{number:03}", canvas, lighting, rng)
        samples.append(Sample(image, points.astype(np.float32), camera=f"camera {camera}"))
    return samples, np.where(unfolded < extent, velocities, -velocities)


def _render_background(shape: tuple[int, int], rng: np.random.Generator) -> Image.Image:
    height, width = shape
    canvas_size = (width * SUPERSAMPLING, height * SUPERSAMPLING)
    background = rng.uniform((80, 90, 50), (130, 130, 80)) + rng.normal(0, 9, (height // 8 + 1, width // 8 + 1, 3))
    canvas = Image.fromarray(background.clip(0, 255).astype(np.uint8)).resize(canvas_size, Image.Resampling.BICUBIC)
    for _ in range(height * width // 600):
        _draw_clutter(ImageDraw.Draw(canvas), rng.uniform(0, (width, height)), rng)
    return canvas


def _sample_points(shape: tuple[int, int], rng: np.random.Generator, bird_count: int | None) -> np.ndarray:
    extent = np.array(shape[::-1])
    if bird_count is None:
        bird_count = max(1, round(rng.uniform(0.4, 1.8) * shape[0] * shape[1] / 1000))
    cluster_centers = rng.uniform(0, extent, (4, 2))
    points = rng.uniform(0, extent, (bird_count, 2))
    clustered_points = cluster_centers[rng.integers(4, size=bird_count)] + rng.normal(0, 16, (bird_count, 2))
    is_clustered = (rng.random(bird_count) < 0.5) & ((clustered_points >= 0) & (clustered_points < extent)).all(1)
    points[is_clustered] = clustered_points[is_clustered]
    return points


def _sample_appearance(rng: np.random.Generator) -> tuple[float, complex, np.ndarray]:
    """Returns the length, heading and color of a bird."""
    length, heading = rng.uniform(4.5, 7.5), np.exp(2j * np.pi * rng.random())
    return length, heading, BIRD_COLORS[rng.integers(len(BIRD_COLORS))] + rng.normal(0, 10, 3)


def _sample_lighting(shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    return np.asarray(Image.fromarray(rng.uniform(0.6, 1.2, (3, 4)).astype(np.float32)).resize(shape[::-1]))[..., None]


def _finalize_image(name: str, canvas: Image.Image, lighting: np.ndarray, rng: np.random.Generator) -> ImageSource:
    pixels = np.asarray(canvas.reduce(SUPERSAMPLING)) * lighting
    return ImageSource(name, Image.fromarray((pixels + rng.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8)))


def _draw_bird(
    draw: ImageDraw.ImageDraw, center: np.ndarray, length: float, heading: complex, color: np.ndarray
) -> None:
    body = complex(*center)
    _draw_ellipse(draw, body, length * heading, 0.65, color)
    _draw_ellipse(draw, body + 0.9 * length * heading, 0.35 * length * heading, 1, color * 0.9)
    _draw_ellipse(draw, body + 1.1 * length * heading, 0.2 * length * heading, 0.7, np.array([205, 45, 40]))


def _draw_clutter(draw: ImageDraw.ImageDraw, center: np.ndarray, rng: np.random.Generator) -> None:
    heading = np.exp(2j * np.pi * rng.random())
    if rng.random() < 0.5:
        straw_color = rng.uniform((170, 150, 70), (210, 190, 110))
        _draw_ellipse(draw, complex(*center), rng.uniform(4, 12) * heading, 0.06, straw_color)
    else:
        stone_color = np.full(3, rng.uniform(70, 190))
        _draw_ellipse(draw, complex(*center), rng.uniform(1, 3.5) * heading, rng.uniform(0.6, 1), stone_color)


def _draw_ellipse(draw: ImageDraw.ImageDraw, center: complex, axis: complex, width: float, color: np.ndarray) -> None:
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    outline = (center + axis * (np.cos(angles) + 1j * width * np.sin(angles))) * SUPERSAMPLING
    fill, outline_color = (tuple((color * shade).clip(0, 255).astype(int).tolist()) for shade in (1, 0.7))
    draw.polygon(outline.view(float).tolist(), fill=fill, outline=outline_color)
