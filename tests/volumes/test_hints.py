"""What a result's text says of a volume that the session lacks."""


async def test_a_path_in_an_unknown_volume_is_explained_in_the_text(box):
    text = (await box.run("open('/mnt/volumes/sales/2026.csv')"))["text"]
    assert "The session has no volume sales. It was created with these: none." in text
