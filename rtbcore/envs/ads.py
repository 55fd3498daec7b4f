"""`AdServer-v0`: a K-armed Bernoulli bandit over ads. Matplotlib is imported only to render."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Env, spaces
from numpy.typing import ArrayLike

from rtbcore.data.datasets.ad_scenarios import resolve_click_rates
from rtbcore.utils.errors import InputError

# The rows of an observation.
IMPRESSIONS_ROW = 0
CLICKS_ROW = 1

FIGURE_INCHES = (6, 4)  # 600 × 400 pixels


class AdServerEnv(Env[np.ndarray, int]):
    """Simulated ads with fixed click rates. An action shows one ad, and the reward is 1 if it is clicked.

    The observation has a row of impressions and a row of clicks so far, with a column for each ad. A step's info
    holds the `click`, and the `regret` so far: the expected clicks lost by not showing the best ad.

    Args:
        scenario: The name of a set of click rates. It is "normal" unless `ctr` is given.
        ctr: Your own click rates, one for each ad.
        impressions: The number of steps after which the environment is truncated.
        reward: `reward(ad, clicked, observation)` replaces the click as the reward.
        render_mode: "human" for a window, "rgb_array" for an image, or "json" for the counts as text.
    """

    metadata = {"render_modes": ["human", "rgb_array", "json"], "render_fps": 30}

    def __init__(
        self,
        scenario: str | None = None,
        ctr: ArrayLike | None = None,
        impressions: int = 10_000,
        reward: Callable[[int, bool, np.ndarray], float] | None = None,
        render_mode: str | None = None,
    ) -> None:
        if impressions < 1:
            raise InputError(f"impressions must be 1 or more, not {impressions}")
        if render_mode is not None and render_mode not in self.metadata["render_modes"]:
            raise InputError(f"render_mode must be human, rgb_array or json, not {render_mode!r}")
        if scenario is None and ctr is None:
            scenario = "normal"
        self.ctrs = resolve_click_rates(scenario, ctr)
        self.regret_by_ad = (self.ctrs.max() - self.ctrs).tolist()  # indexing a list is faster than an array
        self.impressions = impressions
        self.reward = reward
        self.render_mode = render_mode
        self.figure: Any = None

        self.counts = np.zeros((2, len(self.ctrs)), np.int64)
        self.step_count = 0
        self.regret = 0.0
        self.observation_space = spaces.Box(0, impressions, self.counts.shape, np.int64)
        self.action_space: Any = spaces.Discrete(len(self.ctrs))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Reset the counts and the regret to zero, and seed the clicks with `seed`."""
        super().reset(seed=seed)
        self.counts[:] = 0
        self.step_count = 0
        self.regret = 0.0
        return self._get_observation(), {"source": "simulated"}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Serve one impression of the ad with index `action`."""
        ad = int(action)
        if ad != action or not 0 <= ad < len(self.ctrs):
            raise InputError(f"the action must be an ad from 0 to {len(self.ctrs) - 1}, not {action}")
        clicked = bool(self.np_random.random() < self.ctrs[ad])
        self.counts[IMPRESSIONS_ROW, ad] += 1
        self.counts[CLICKS_ROW, ad] += clicked
        self.step_count += 1
        self.regret += self.regret_by_ad[ad]

        observation = self._get_observation()
        reward = clicked if self.reward is None else self.reward(ad, clicked, observation)
        terminated = False  # there is no terminal state
        truncated = self.step_count >= self.impressions
        return observation, float(reward), terminated, truncated, {"click": clicked, "regret": self.regret}

    def render(self) -> Any:
        """Render each ad's impressions and clicks so far, according to `render_mode`."""
        if self.render_mode == "json":
            return self._render_json()
        if self.render_mode == "rgb_array":
            return self._render_rgb_array()
        if self.render_mode == "human":
            self._render_window()
        return None

    def close(self) -> None:
        """Close the window, if there is one."""
        if self.figure is not None and self.render_mode == "human":
            import matplotlib.pyplot as plt

            plt.close(self.figure)
        self.figure = None

    def _get_observation(self) -> np.ndarray:
        if self.render_mode == "human":  # Gymnasium requires this mode to render at every step
            self.render()
        return self.counts.copy()

    def _render_json(self) -> str:
        ads = [
            {"ad": ad, "impressions": impressions, "clicks": clicks}
            for ad, (impressions, clicks) in enumerate(self.counts.T.tolist())
        ]
        return json.dumps({"source": "simulated", "impressions": self.step_count, "ads": ads})

    def _render_rgb_array(self) -> np.ndarray:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        if self.figure is None:
            self.figure = Figure(figsize=FIGURE_INCHES)
            FigureCanvasAgg(self.figure)  # attaches itself, and needs no display
        self._draw_bars()
        self.figure.canvas.draw()
        rgba = np.array(self.figure.canvas.buffer_rgba())
        return rgba[:, :, :3]

    def _render_window(self) -> None:
        import matplotlib.pyplot as plt

        if self.figure is None:
            self.figure = plt.figure(figsize=FIGURE_INCHES)
            if self.figure.canvas.required_interactive_framework:  # without a display, `show` would warn
                self.figure.show()
        self._draw_bars()
        self.figure.canvas.draw_idle()
        self.figure.canvas.flush_events()

    def _draw_bars(self) -> None:
        self.figure.clear()
        axes = self.figure.add_subplot(title=f"Simulated ads after {self.step_count:,} impressions", xlabel="ad")
        ads = np.arange(len(self.ctrs))
        axes.bar(ads, self.counts[IMPRESSIONS_ROW], label="impressions")
        axes.bar(ads, self.counts[CLICKS_ROW], label="clicks")
        axes.locator_params(integer=True)
        axes.legend(frameon=False)
