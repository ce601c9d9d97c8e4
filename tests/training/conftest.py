import lightning
import pytest


@pytest.fixture
def own_trainer():
    """Makes a quiet Trainer, as a user would."""

    def make(epochs, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        return lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", enable_model_summary=False, **quiet | options
        )

    return make
