"""Teach one query to find a colour: its points move over a pyramid until their sum has it.

Coarse levels see far and fine ones see exactly, which is why deformable attention has both. The
image is the Middlebury 2014 motorcycle that scikit-image ships (Scharstein et al.).
"""

import _common
import torch
from matplotlib.figure import Figure
from torch.nn.functional import avg_pool2d

import matchops

SHRINK, POINTS, STEPS = (8, 24, 64), 8, 200
WANTED = 0.75, 0.1, 0.1  # the red of the tank


def main() -> None:
    args = _common.parser("attend", __doc__).parse_args()
    image = _common.motorcycle(args.device)[0][..., :448, :704]
    levels = [avg_pool2d(image, shrink) for shrink in SHRINK]
    shapes = [level.shape[2:] for level in levels]
    value = torch.cat([level.flatten(2).mT for level in levels], 1)[:, :, None]

    torch.manual_seed(0)
    start = (0.3 + 0.4 * torch.rand(1, 1, 1, len(levels), POINTS, 2)).to(args.device)
    location = start.clone().requires_grad_()
    logits = torch.zeros_like(start[..., 0], requires_grad=True)
    optimizer = torch.optim.Adam([logits], 0.01)
    optimizer.add_param_group({"params": location, "lr": 0.003})
    errors = []
    for _ in range(STEPS):
        colour = matchops.deform_attention(value, shapes, location, logits, softmax=True)
        error = (colour - colour.new_tensor(WANTED)).norm()
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
        errors.append(error.item())
    print(f"distance from the colour: {errors[0]:.3f} before, {errors[-1]:.3f} after")

    figure = Figure((12.6, 3.1), layout="constrained")
    weights = logits.detach().flatten().softmax(0).view(len(levels), POINTS).cpu()
    before, after = (points.detach()[0, 0, 0].cpu() for points in (start, location))
    for index, axes in enumerate(figure.subplots(1, len(levels))):
        pixels = levels[index][0].movedim(0, 2).cpu().numpy()
        axes.imshow(pixels, extent=(0, 1, 1, 0), aspect=448 / 704)
        axes.plot(*torch.stack([before[index], after[index]]).movedim(2, 0), color="white")
        axes.scatter(*after[index].T, 1000 * weights[index], "cyan", zorder=3)
        axes.set_title(f"level {index}: {shapes[index][0]} x {shapes[index][1]}")
        axes.set_axis_off()
    _common.save(figure, args.output)


if __name__ == "__main__":
    main()
