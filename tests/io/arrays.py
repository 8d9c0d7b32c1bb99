from hst_jax.io.images import as_picture
from hst_jax.io.scans import scan_from_array


def image_from_array(array, window=()):
    return as_picture(scan_from_array(array, window).shown())
