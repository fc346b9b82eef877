"""Balance CartPole with PPO, with one DeepSpeed engine for the actor and one for the critic.

torchrun --standalone --nproc-per-node 2 examples/actor_critic.py --stage 2
"""

import argparse

import cpu_startup  # noqa: F401 (has to come before deepspeed)

# isort: split
import deepspeed
import gymnasium
import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from torch import Tensor, nn
from torch.distributions import Categorical
from tqdm import trange

import dsdecouple

GAMES, MOVES = 8, 64  # played side by side on each rank, and moves in each between two rounds of training
EPOCHS = 10  # updates in a round
DISCOUNT, SMOOTHING, CLIP = 0.98, 0.9, 0.2
REWARD_SCALE = 0.1  # keeps the values within reach of a freshly initialised critic


def make_engine(outputs: int, stage: int, rounds: int) -> DeepSpeedEngine:
    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
    config = {
        "train_micro_batch_size_per_gpu": GAMES * MOVES,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000},
    }
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=rounds * EPOCHS)
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


@torch.no_grad()
def play(
    games: gymnasium.vector.VectorEnv, state: Tensor, actor: DeepSpeedEngine, critic: DeepSpeedEngine
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Play on from `state`. Returns where the games stand, and the moves with what each was worth."""
    steps = []
    for _ in range(MOVES):
        policy = Categorical(logits=actor(state))
        action = policy.sample()
        results = games.step(action.cpu().numpy())[:4]
        after, reward, fell, timed_out = (torch.as_tensor(x, device=actor.device) for x in results)
        steps.append((state, action, policy.log_prob(action), after, reward.float(), fell, timed_out))
        state = after
    states, actions, log_probs, after, rewards, fell, timed_out = map(torch.stack, zip(*steps, strict=True))

    values = critic(states).squeeze(-1)
    advantages = REWARD_SCALE * rewards + DISCOUNT * critic(after).squeeze(-1) * ~fell - values
    for move in reversed(range(MOVES - 1)):
        advantages[move] += DISCOUNT * SMOOTHING * advantages[move + 1] * ~(fell | timed_out)[move]
    real = rewards > 0  # The move after a game's last only sets up the next game.
    return state, tuple(x[real] for x in (states, actions, log_probs, advantages, advantages + values))


def train(actor: DeepSpeedEngine, critic: DeepSpeedEngine, moves: tuple[Tensor, ...]) -> None:
    states, actions, old_log_probs, advantages, returns = moves
    advantages = (advantages - advantages.mean()) / advantages.std()
    for _ in range(EPOCHS):
        ratio = (Categorical(logits=actor(states)).log_prob(actions) - old_log_probs).exp()
        policy_loss = -torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
        value_loss = (critic(states).squeeze(-1) - returns).square().mean()

        dsdecouple.backward(policy_loss + value_loss, inputs=[actor, critic])  # one loss, two engines
        for engine in (actor, critic):
            if engine.accumulation_boundary():
                engine.clip_grad_norm_(0.5)  # each by its own norm
                engine.optimizer_step()
                engine.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train an actor and a critic on CartPole.")
    parser.add_argument("--stage", type=int, choices=range(4), default=2, help="ZeRO stage")
    parser.add_argument("--rounds", type=int, default=80, help="rounds of playing and training")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    deepspeed.init_distributed()
    rank = dist.get_rank()
    torch.manual_seed(rank)
    actor, critic = make_engine(2, args.stage, args.rounds), make_engine(1, args.stage, args.rounds)
    games = gymnasium.wrappers.vector.RecordEpisodeStatistics(
        gymnasium.make_vec("CartPole-v1", GAMES), buffer_length=2 * GAMES
    )
    state = torch.as_tensor(games.reset(seed=1000 * rank)[0], device=actor.device)

    for _ in (progress := trange(args.rounds, desc=f"ZeRO-{args.stage}", unit="round", disable=rank != 0)):
        state, moves = play(games, state, actor, critic)
        train(actor, critic, moves)
        score = sum(games.return_queue) / max(len(games.return_queue), 1)
        progress.set_postfix(moves=f"{score:.0f}")
    if rank == 0:
        print(f"The pole stays up for {score:.0f} moves, of 500 at most. A random player manages about 22.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
