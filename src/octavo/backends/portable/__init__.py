"""Every op in plain array code, for numpy and torch: the specification that other back ends are tested against."""
