// A slider for each block, over a bar of that block's share of the LoRA.

import { box, element } from "../drawing/elements.js";
import { blockWeights, PRESETS, withWeight } from "../maths/blocks.js";
import { percent } from "../maths/scales.js";

/** @typedef {import("../maths/blocks.js").Block & {encoder: boolean}} Block */

/** @type {import("../panel.js").Builder<{blocks: Block[]}>} */
export function sliders({ blocks }, { inputs }) {
  const text = () => inputs?.read("blocks")?.blocks;
  const largest = Math.max(...blocks.map((block) => block.share));

  const rows = blocks.map((block) => {
    const { name, share } = block;
    const slider = element("input", { type: "range", step: "0.05", ariaLabel: name });
    slider.oninput = () => inputs?.write({ blocks: withWeight(blocks, text(), [block], slider.valueAsNumber) });
    const [track, figure] = [box("track", slider), box("weight")];
    track.style.setProperty("--share", `${(100 * share) / largest || 0}%`);
    return { name, slider, figure, cells: [box("block", name), box("share", percent(share)), track, figure] };
  });

  const presets = element("select", { ariaLabel: "Preset" }, ...["Preset…", ...Object.keys(PRESETS)].map((name) => element("option", {}, name)));
  presets.onchange = () => {
    const off = PRESETS[presets.value](blocks.filter((block) => !block.encoder));
    inputs?.write({ blocks: withWeight(blocks, "", off, 0) });
    presets.selectedIndex = 0;
  };

  function inputsChanged() {
    const now = text(); // undefined while a link supplies it
    const weights = blockWeights(blocks, now ?? "?");
    presets.disabled = now === undefined;
    for (const { name, slider, figure } of rows) {
      const { weight = null, named = weight } = weights.get(name) ?? {};
      // Its left end is "off". A weight outside the usual range can be typed, and then it has room.
      const [min, max] = [Math.min(Number(slider.min), weight ?? 0), Math.max(2, Number(slider.max), weight ?? 0)];
      Object.assign(slider, { min, max, value: named ?? 1, disabled: now === undefined });
      figure.textContent = weight === null ? "mixed" : weight.toFixed(2);
    }
  }

  inputsChanged();
  return { controls: [presets], content: box("sliders", ...rows.flatMap((row) => row.cells)), inputsChanged };
}
