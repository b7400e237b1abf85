"""Time jaxml beside its peers. Each side of a row runs in a fresh process of its own."""
