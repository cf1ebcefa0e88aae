"""How a stored picture becomes an upright one of the wanted size: scaled to cover, cropped at the centre."""

from dataclasses import dataclass

import numpy as np

from cosmos25.data.samples import ClipError

# Far above what real datasets hold.
MAX_FRAME_SIDE = 16_384
MAX_FRAME_PIXELS = 8_192 * 8_192


def check_frame_size(width: int, height: int) -> None:
    if max(width, height) > MAX_FRAME_SIDE or width * height > MAX_FRAME_PIXELS:
        raise ClipError(
            f"its frames are {width}x{height}, past the limit of {MAX_FRAME_SIDE} a side or {MAX_FRAME_PIXELS:,} pixels"
        )


@dataclass(frozen=True)
class Framing:
    """What a file says about showing its pictures. The flips apply after the transposition."""

    pixel_aspect: float = 1.0
    transposed: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    @classmethod
    def from_display_matrix(cls, matrix: bytes, pixel_aspect: float) -> "Framing":
        # A stored point (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        if abs(b) > abs(a):
            return cls(pixel_aspect, transposed=True, flip_rows=b < 0, flip_columns=c < 0)
        return cls(pixel_aspect, flip_rows=d < 0, flip_columns=a < 0)

    def shown_size(self, stored_height: int, stored_width: int) -> tuple[float, float]:
        size = (float(stored_height), stored_width * self.pixel_aspect)
        return size[::-1] if self.transposed else size

    def cover_size(
        self, stored_height: int, stored_width: int, height: int, width: int, *, stretch: bool = False
    ) -> tuple[int, int]:
        """The (height, width) to scale the stored picture to, so that once upright it just covers the wanted size.

        With `stretch` it takes exactly that size, and nothing is cropped.
        """
        if stretch:
            return (width, height) if self.transposed else (height, width)
        shown_height, shown_width = self.shown_size(stored_height, stored_width)
        scale = max(height / shown_height, width / shown_width)
        size = (max(height, round(shown_height * scale)), max(width, round(shown_width * scale)))
        if max(size) > MAX_FRAME_SIDE:
            raise ClipError(f"its frames, {shown_width:.0f}x{shown_height:.0f}, are too narrow for {width}x{height}")
        return size[::-1] if self.transposed else size

    def upright_crop(self, picture: np.ndarray, height: int, width: int) -> np.ndarray:
        if self.transposed:
            picture = picture.swapaxes(0, 1)
        picture = picture[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]
        top, left = (picture.shape[0] - height) // 2, (picture.shape[1] - width) // 2
        return picture[top : top + height, left : left + width]
