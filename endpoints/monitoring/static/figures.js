// Number formatting. Sizes use the same units as `gpuloom plan`.

const MIB = 2 ** 20;
const GIB = 2 ** 30;

export const sum = (items, valueOf) => items.reduce((total, item) => total + (valueOf(item) ?? 0), 0);
export const count = (value) => value.toLocaleString("en-US", { maximumFractionDigits: value < 10 ? 1 : 0 });
export const percent = (fraction) => `${Math.round(fraction * 100)}%`;
export const duration = (seconds) => (seconds < 1 ? `${count(seconds * 1000)} ms` : `${count(seconds)} s`);
export const size = (bytes) => (bytes < GIB ? `${count(bytes / MIB)} MiB` : `${(bytes / GIB).toFixed(2)} GiB`);
