// Stack, Merge, Compare, Refit and Bake take any number of LoRAs: there is always one free socket.

const NUMBERED = /^lora_(\d+)$/;
const DECLARED = 2;

/** @type {(node: any) => any[]} */
export const numberedSockets = (node) => node.inputs.filter((/** @type {any} */ input) => NUMBERED.test(input.name));

/** @param {any} node */
export function keepOneSocketFree(node) {
  const sockets = numberedSockets(node);
  const used = sockets.findLastIndex((/** @type {any} */ input) => input.link != null) + 1;
  const wanted = Math.max(DECLARED, used + 1);
  for (const spare of sockets.slice(wanted).reverse()) node.removeInput(node.inputs.indexOf(spare));
  if (sockets.length < wanted) {
    const { type, shape } = sockets[0];
    node.addInput(`lora_${wanted}`, type, { shape });
  }
}
