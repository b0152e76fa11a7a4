"""Translation of Segment tracking messages, which RudderStack clients also send, into rows."""

from coterie.events.segment.messages import TranslatedBatch, translate_messages

__all__ = ["TranslatedBatch", "translate_messages"]
