"""The archive from which a gateway builds the model's tokenizer."""

import io
import tempfile
import zipfile
from pathlib import Path

from phalanx.errors import UnavailableError, first_line
from phalanx.scheduler.model import Model
from phalanx.scheduler.text.tokenizer import Tokenizer


def zip_tokenizer(model: Model, tokenizer: Tokenizer) -> bytes:
    """The tokenizer as it is served, so with --tokenizer and --chat-template. It blocks."""
    archive = io.BytesIO()
    try:
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(archive, "w") as zipped:
            tokenizer.pretrained.save_pretrained(folder)
            configs = Path(model.folder, "config.json"), Path(model.folder, "generation_config.json")
            for path in filter(Path.is_file, [*sorted(Path(folder).iterdir()), *configs]):
                # A bare ZipInfo has a fixed date, so replicas give the same fingerprint.
                zipped.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_DEFLATED)
            # A gateway has none of the model's files.
            if "config.json" not in zipped.namelist():
                zipped.writestr(zipfile.ZipInfo("config.json"), model.config_json, zipfile.ZIP_DEFLATED)
    # tokenizers reports a full disk as a bare Exception.
    except Exception as error:
        raise UnavailableError(f"Cannot pack the tokenizer: {first_line(error)}") from error
    return archive.getvalue()
