// DOM pieces. Strings become text nodes, never markup: names in a file are anyone's to choose.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** @type {(role: string, ...children: (Node | string)[]) => HTMLDivElement} */
export const box = (role, ...children) =>
  element("div", { className: `spectra-${role}` }, ...children);

/**
 * Buttons of which one is pressed, at first the first.
 * @type {(labels: string[], choose: (index: number) => void) => HTMLElement}
 */
export function switches(labels, choose) {
  const buttons = labels.map((label, index) => {
    const onclick = () => {
      buttons.forEach((button, other) => (button.ariaPressed = String(other === index)));
      choose(index);
    };
    return element("button", { type: "button", ariaPressed: String(!index), onclick }, label);
  });
  return box("switches", ...buttons);
}

/**
 * Each entry is a label and the name of its colour.
 * @type {(entries: [string, string][]) => HTMLElement[]}
 */
export const legend = (entries) =>
  entries.map(([label, colour]) => {
    const key = box("key", label);
    key.style.setProperty("--key", `var(--spectra-${colour})`);
    return key;
  });

/** @param {number} index */
export const seriesColour = (index) => `series-${index % 6}`;
