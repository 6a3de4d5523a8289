"""The limit on a picture's size."""


def check_size(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise ValueError(f"it declares {width}×{height} pixels, over max_pixels={max_pixels:,}. Raise that")
