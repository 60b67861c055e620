from hypothesis import strategies as st

cuts = st.lists(st.integers(1, 5000) | st.integers(1, 9), min_size=1, max_size=8)


def split(data, sizes):
    """The data in pieces of these sizes, over and over."""
    position = turn = 0
    while position < len(data):
        size = sizes[turn % len(sizes)]
        yield data[position : position + size]
        position, turn = position + size, turn + 1
