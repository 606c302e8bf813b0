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
    const slider = element("input", { type: "range", min: "-1", max: "2", step: "0.05", ariaLabel: name });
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
      const weight = weights.get(name) ?? null;
      Object.assign(slider, { value: weight ?? 1, disabled: now === undefined });
      figure.textContent = weight === null ? "mixed" : weight.toFixed(2);
    }
  }

  inputsChanged();
  return { controls: [presets], content: box("sliders", ...rows.flatMap((row) => row.cells)), inputsChanged };
}
