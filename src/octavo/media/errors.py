"""The one error of a picture."""


class PictureError(Exception):
    """A picture cannot be read. The message ends a sentence that begins with the picture's place in the request."""

    @classmethod
    def too_large(cls, max_bytes: int) -> "PictureError":
        return cls(f"is larger than {max_bytes >> 20} MiB (VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB)")
