"""A folder as a zip that is written while it is sent, for sessions and volumes alike.

The items that describe the folder are untrusted. Whatever they say, no entry unpacks outside the archive's
folder, memory is bounded, and the zip's directory is written only after the last item has come.
"""
