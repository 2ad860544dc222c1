"""Images in prompts: reading them safely, preparing their pixels, and expanding placeholders."""

from core.loader.images.files import ProcessorFiles, read_processor_files
from core.loader.images.processor import ImageProcessor, Intake

__all__ = ["ImageProcessor", "Intake", "ProcessorFiles", "read_processor_files"]
