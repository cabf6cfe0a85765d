// Runs the checks of one module: node host.mjs MODULE. A check that fails traps, which ends node with an error.
import { readFileSync } from "node:fs";

const print = (text, length) => console.log(Buffer.from(instance.exports.memory.buffer, text, length).toString());
const { instance } = await WebAssembly.instantiate(readFileSync(process.argv[2]), { host: { print } });
instance.exports.check();
