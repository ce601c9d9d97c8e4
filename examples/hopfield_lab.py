# %% [markdown]
# # A Hopfield laboratory
#
# Run this file whole with `python hopfield_lab.py`, or cell by cell in an editor that knows `# %%`
# cells, such as VS Code, Spyder or Jupyter with jupytext. Pictures also go to `logs/hopfield-lab/`.

# %%
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont

import hamtorch as ham

torch.manual_seed(0)
folder = Path("logs", "hopfield-lab")
folder.mkdir(parents=True, exist_ok=True)


def keep(figure, name):
    figure.savefig(folder / f"{name}.png")
    return figure


# %% [markdown]
# ## 1. Store four pictures
#
# Each pixel is a neuron, at -1 or +1. Hebb's rule sets the weight between two neurons to the sum,
# over the pictures, of their product.

# %%
y, x = torch.meshgrid(torch.arange(20) - 9.5, torch.arange(20) - 9.5, indexing="ij")
shapes = {
    "disc": x**2 + y**2 < 64,
    "bars": x % 10 < 5,
    "checks": x * y > 0,
    "wedges": x.abs() > y.abs(),
}
pictures = torch.stack(list(shapes.values())) * 2.0 - 1
memory = ham.AssociativeMemory.from_patterns(pictures)
memory.names = tuple(shapes)
print("fixed points:", memory.stored.tolist())
keep(ham.plots.patterns(memory), "patterns")

# %%
keep(ham.plots.weights(memory), "weights")

# %% [markdown]
# ## 2. Recall them from damaged copies
#
# *Try:* how many of the 400 pixels can you flip? What comes back from 300 flips?

# %%
probes = ham.corrupt(pictures, flips=100)
keep(ham.plots.before_and_after(memory, probes, pictures), "recall")

# %% [markdown]
# ## 3. Watch the energy fall
#
# Neurons update one at a time, and no update raises the energy. The overlap with a picture is 1
# when the state is that picture, and near 0 when the two are unrelated.

# %%
states = memory.trajectory(probes[0], asynchronous=True, generator=torch.default_generator)
print("smallest fall in energy:", -memory.energy(states).diff().max().item())
keep(ham.plots.trajectory(memory, states), "trajectory")

# %%
film = ham.plots.animation(memory, states, frames=12)
film.save(folder / "recall.gif")
film  # noqa: B018

# %% [markdown]
# ## 4. Find the states that nobody stored
#
# From random starts, the network also settles on the pictures' negatives, and on mixtures: the
# majority vote of three. A basin's radius is the number of flips that a picture still survives.
#
# *Try:* update all neurons at once, with `asynchronous=False`. Which kind of end is new?

# %%
found = ham.attractors(memory, asynchronous=True)
print(found)
keep(ham.plots.attractors(found), "attractors")

# %% [markdown]
# ## 5. Heat it
#
# At a temperature, a neuron sometimes goes against its field. A mixture is a shallow minimum, and
# melts into one of its pictures by 0.46. The pictures themselves last until 1.
#
# *Try:* temperatures of 0.1 and 1.2.

# %%
mixture = pictures[:3].sum(0).sign()
print("a mixture's overlaps:", memory.overlaps(mixture).round(decimals=2))
warm = memory.trajectory(mixture, 30, asynchronous=True, by_step=True, temperature=0.5)
keep(ham.plots.trajectory(memory, warm), "melting")

# %%
copies = pictures[0].expand(20, -1, -1)
for temperature in (0.2, 0.5, 0.8, 1.1, 1.4):
    end = memory.recall(copies, 30, asynchronous=True, temperature=temperature)
    print(f"T = {temperature}: overlap {memory.overlaps(end.state)[:, 0].mean():.2f}")

# %% [markdown]
# ## 6. Overload it
#
# Hebb's rule holds about 0.14 random patterns for each neuron. Other rules hold more.
#
# *Try:* a larger network, for a sharper fall. With `flips=0`, does projection ever fail?

# %%
priors = ["hebb", "storkey", "projection"]
results = ham.sweep(100, range(5, 61, 5), flips=5, prior=priors, trials=12, settled=True)
keep(ham.plots.capacity(results, "load"), "capacity")

# %% [markdown]
# ## 7. Store pictures that resemble each other
#
# Letters share their background, so Hebb's rule merges them long before its capacity. `store`
# trains the weights, and needs only a few inputs for each neuron.


# %%
def letter(character):
    image = Image.new("1", (16, 16))
    font = ImageFont.load_default(16)
    ImageDraw.Draw(image).text((8, 8), character, 1, font, "mm", stroke_width=1)
    return torch.tensor(list(image.convert("L").tobytes())).view(16, 16) > 0


word = "HOPFIELD"
letters = torch.stack([letter(character) for character in word]) * 2.0 - 1
for prior in priors:
    held = ham.AssociativeMemory.from_patterns(letters, prior=prior).stored
    print(f"{prior} holds {held.sum()} of {len(word)}")

trained = ham.store(letters, fan_in=24, hidden=False, names=list(word))
smudged = ham.corrupt(letters, flips=12)
keep(ham.plots.before_and_after(trained, smudged), "letters")

# %%
keep(ham.plots.wiring(trained), "wiring")

# %% [markdown]
# ## 8. Forget one
#
# *Try:* `hidden=True` in section 7. Where do random starts end then?

# %%
without_p = ham.store(start=trained, forget=[word.index("P")])
keep(ham.plots.before_and_after(without_p, letters), "forgetting")
