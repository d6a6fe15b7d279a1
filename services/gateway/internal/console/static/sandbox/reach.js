// All that decides what a sandbox may reach, in a few lines.

import { get, isForbidden, list } from "../lib/api.js";
import { h, tags } from "../lib/ui.js";

/** @typedef {{allow: string[], deny: string[]}} Rules */

// The cap and profiles seldom change, and reading a tenant counts all that it uses.
const keptMillis = 10_000;

/** Returns what describes a sandbox, again and again. @param {AbortSignal} signal */
export function describeReach(signal) {
  let readAt = 0;
  /** @type {{cap?: Rules, profiles: Map<string, Rules>}} */
  let shared = { profiles: new Map() };
  return async (/** @type {any} */ s) => {
    if (Date.now() - readAt > keptMillis) {
      shared = await readShared(signal);
      readAt = Date.now();
    }
    const { allow, deny } = withProfiles(s.egress, shared.profiles);
    const secrets = [...new Set(Object.values(s.secrets))];
    const allowed = [
      allow.length > 0 && line("", allow),
      secrets.length > 0 && line("the hosts of ", secrets),
      s.ask && line("whatever is approved", []),
    ].filter(Boolean);
    return [
      ...(allowed.length > 0 ? allowed : [line("nothing", [])]),
      deny.length > 0 && line("but never ", deny),
      shared.cap && capLine(shared.cap),
    ];
  };
}

/** @param {string} text @param {string[]} names */
const line = (text, names) => h("div", {}, text, tags(names));

/** @param {Rules} cap */
const capLine = ({ allow, deny }) =>
  h(
    "div",
    {},
    "within the tenant's cap: ",
    allow.length > 0 ? tags(allow) : "nothing",
    deny.length > 0 && ["less ", ...tags(deny)],
  );

/** @param {AbortSignal} signal */
async function readShared(signal) {
  try {
    const [tenant, { items }] = await Promise.all([
      get("tenants/me", signal),
      list("egress/profiles?page_size=50", "profiles", signal),
    ]);
    return { cap: tenant.egress_cap ?? undefined, profiles: new Map(items.map((p) => [`@${p.name}`, p.rules])) };
  } catch (error) {
    // A sandbox's token may read neither.
    if (isForbidden(error)) return { profiles: new Map() };
    throw error;
  }
}

/**
 * Puts their rules in the place of profiles' names. A profile that is denied denies all that it names.
 * @param {Rules} rules
 * @param {Map<string, Rules>} profiles
 */
function withProfiles(rules, profiles) {
  const expand = (/** @type {string} */ rule) => profiles.get(rule) ?? { allow: [rule], deny: [] };
  const allowed = rules.allow.map(expand);
  const denied = rules.deny.map(expand);
  return {
    allow: allowed.flatMap((part) => part.allow),
    deny: [...allowed.flatMap((part) => part.deny), ...denied.flatMap((part) => [...part.allow, ...part.deny])],
  };
}
