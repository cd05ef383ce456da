// The syncs: their pace, the load on the link, and who holds them up. A node sees them as they
// happen. An outsider has only the last seal.

import { bits, byId, counted, duration, facts, fill, html, percent, rounded, withCode } from "./dom.js";
import { nameOf } from "./people.js";

const pace = (seconds) => `one every ${duration(seconds)}`;

function link({ sent_bytes_per_second: up, received_bytes_per_second: down, link_bytes_per_second: most }) {
  const load = Math.max(up, down) / most;
  const gauge = html("span", { class: "fill", style: { width: percent(Math.min(load, 1)) } });
  return [
    html("b", {}, `${load < 0.01 ? "under 1%" : `${Math.round(100 * load)}%`} busy`),
    ` if it carries ${bits(most)}: ${bits(up)} up, ${bits(down)} down`,
    html("span", { class: "gauge" }, gauge),
  ];
}

const straggler = (each) =>
  html(
    "p",
    {},
    html("b", {}, nameOf(each)),
    ` came last in ${Math.round(100 * each.share_of_syncs)}% of them, by ${duration(each.seconds)}`,
  );

function ofNode(syncs) {
  const { outer_steps: steps, seconds_per_outer_step: seconds, stragglers } = syncs;
  return {
    "Outer steps": [html("b", {}, seconds ? pace(seconds) : "none of late"), `; ${rounded(steps)} since the last seal`],
    "This link": link(syncs),
    "Slowed by": stragglers.length ? stragglers.map(straggler) : seconds && "nobody",
  };
}

function ofOutsider({ seconds_per_outer_step: seconds, result_bytes_per_second: results }) {
  return {
    "Outer steps": seconds && html("b", {}, pace(seconds)),
    "Each link": results && [html("b", {}, bits(results)), " of results down"],
    "Slowed by": withCode("A node's own page shows that. `node status` gives its address."),
  };
}

export function drawSyncs({ node, rates }, state, last) {
  const idle = state.hasCountdown ? "None is measured yet." : "None is under way.";
  const before = last?.outer_steps ? ` Round ${last.round} had ${counted(last.outer_steps, "outer step")}.` : "";
  let [note, found] = ["", { "Outer steps": `${state.isKnown ? idle : "Not known."}${before}` }];
  if (state.hasCountdown && node?.syncs) [note, found] = [`in the last ${duration(node.syncs.seconds)}`, ofNode(node.syncs)];
  else if (state.name === "live" && !node && rates) [note, found] = [`in round ${rates.round}`, ofOutsider(rates)];
  fill(byId("syncs-note"), note);
  fill(byId("syncs"), facts(found));
}
