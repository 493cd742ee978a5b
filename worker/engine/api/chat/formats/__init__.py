"""One file per format of tool calls."""

from worker.engine.api.chat.formats.base import ToolFormat
from worker.engine.api.chat.formats.granite import Granite
from worker.engine.api.chat.formats.hermes import Hermes
from worker.engine.api.chat.formats.llama import Llama

# In the order of looking: Hermes 3's template has Llama's sign too.
FORMATS: dict[str, ToolFormat] = {"granite": Granite(), "hermes": Hermes(), "llama": Llama()}
