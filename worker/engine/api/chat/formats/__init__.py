"""One file per way of writing an answer."""

from worker.engine.api.chat.formats.base import ChatFormat
from worker.engine.api.chat.formats.deepseek import DeepSeekV3, DeepSeekV31
from worker.engine.api.chat.formats.dsml import Dsml
from worker.engine.api.chat.formats.granite import Granite
from worker.engine.api.chat.formats.harmony import Harmony
from worker.engine.api.chat.formats.hermes import Hermes
from worker.engine.api.chat.formats.llama import Llama
from worker.engine.api.chat.formats.xtml import Xtml

# In the order of looking: Hermes 3's template has Llama's sign too, and DeepSeek V3's has that of V3.1.
FORMATS: dict[str, ChatFormat] = {
    "deepseek_v3": DeepSeekV3(),
    "deepseek_v31": DeepSeekV31(),
    "deepseek_v4": Dsml(),
    "granite": Granite(),
    "harmony": Harmony(),
    "hermes": Hermes(),
    "kimi_k3": Xtml(),
    "llama": Llama(),
}
