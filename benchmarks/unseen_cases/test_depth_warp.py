import torch
import torch.nn.functional as F


def reproject(image, points, shift):
    moved = points + shift
    grid = moved[..., :2] / moved[..., 2:]
    source = image * 2 - 1
    warped = F.grid_sample(source, grid, align_corners=False)
    warped = warped.nan_to_num(nan=-1.0)
    return (warped + 1) / 2


def test_point_on_the_camera_plane():
    torch.manual_seed(16)
    image, points = torch.rand(1, 2, 6, 6), torch.rand(1, 3, 3, 3)
    points[0, 1, 1, 2] = -1.0
    args = image, points, torch.tensor([0.1, -0.2, 1.0])
    torch.testing.assert_close(torch.compile(reproject)(*args), reproject(*args))
