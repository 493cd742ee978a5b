"""Request bodies. Unknown fields and nulls are ignored, as clients expect."""
